package sandbox

import (
	"context"
	"errors"
	"io"

	"golang.org/x/sys/unix"

	"github.com/deltabox/deltabox/internal/shell"
	"github.com/deltabox/deltabox/internal/store"
)

// Attach connects a terminal to the persistent shell. The caller must then call Wait.
func (s *Sandbox) Attach(ctx context.Context, size unix.Winsize) (c *Command, err error) {
	err = s.use(ctx, func(in *instance) error {
		p, err := in.needShell()
		if err != nil {
			return err
		}
		if err := p.terminal.Resize(size); err != nil {
			return err
		}
		cs := in.commands
		c = cs.newCommand(store.Command{})
		c.Pid, c.input = p.Pid, p.terminal
		attached, detached := context.WithCancel(context.Background())
		c.endKeys = func(ctx context.Context) {
			ctx, cancel := context.WithCancel(ctx)
			defer cancel()
			defer context.AfterFunc(attached, cancel)()
			p.bash.EndInput(ctx)
		}
		c.attach = func(ctx context.Context, screen io.Writer) (Exit, error) {
			defer detached()
			defer func() {
				cs.mu.Lock()
				defer cs.mu.Unlock()
				delete(cs.attached, c.ID)
			}()
			code, err := p.bash.Attach(ctx, screen)
			if errors.Is(err, shell.ErrEnded) || errors.Is(err, shell.ErrReplaced) {
				return Exit{Code: 128 + int32(unix.SIGHUP), Note: err.Error()}, nil
			}
			return Exit{Code: int32(code)}, err
		}
		cs.mu.Lock()
		defer cs.mu.Unlock()
		cs.attached[c.ID] = c
		return nil
	})
	return c, err
}
