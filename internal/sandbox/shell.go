package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/deltabox/deltabox/internal/deltacr"
	"github.com/deltabox/deltabox/internal/shell"
	"github.com/deltabox/deltabox/internal/store"
)

// persistentShell is a sandbox's bash. It is the shell.Host of that bash, under the sandbox's lock.
type persistentShell struct {
	store.Shell
	engine   *deltacr.Engine
	terminal *deltacr.Port
	bash     *shell.Shell
	tag      uint64 // of the line that is being submitted
}

func (p *persistentShell) Lend(files map[int]*os.File) error {
	return p.engine.Lend(p.Pid, p.tag, files)
}
func (p *persistentShell) Signal(signal unix.Signal) error { return p.engine.Signal(signal, p.Pid) }

// openShell needs mu to be held.
func (cs *commands) openShell(pid int32, terminal *deltacr.Port) {
	p := &persistentShell{Shell: store.Shell{Pid: pid, Terminal: terminal.ID}, engine: cs.instance.engine, terminal: terminal}
	p.bash = shell.Open(terminal.File, p)
	cs.shell, cs.terminals[terminal.ID] = p, p
	go func() {
		<-p.bash.Ended()
		terminal.Close()
		cs.mu.Lock()
		defer cs.mu.Unlock()
		if cs.terminals[terminal.ID] == p {
			delete(cs.terminals, terminal.ID)
		}
	}()
}

// restoreShell needs mu to be held. revived is nil if the shell's terminal has stayed connected.
func (cs *commands) restoreShell(saved store.Shell, revived *deltacr.Port) {
	if revived != nil {
		cs.openShell(saved.Pid, revived)
	} else {
		cs.shell = cs.terminals[saved.Terminal]
	}
}

// keepWaking sees to it that a line begins, since the checkpoint may be from before the shell was told of it.
func (p *persistentShell) keepWaking(line *Command) {
	for pause := time.Millisecond; ; pause = min(2*pause, time.Second) {
		select {
		case <-line.ended:
			return
		case <-time.After(pause):
			p.bash.Wake()
		}
	}
}

// needShell returns the shell, and starts it if there is none.
func (in *instance) needShell() (*persistentShell, error) {
	cs := in.commands
	cs.mu.Lock()
	p := cs.shell
	cs.mu.Unlock()
	if p != nil {
		return p, nil
	}
	argv, env, startup := shell.Program()
	size := unix.Winsize{Row: 24, Col: 80}
	program, err := in.program(ExecSpec{Argv: argv, Env: env, Terminal: &size})
	if err != nil {
		return nil, err
	}
	w := wiring{instance: in}
	defer w.close()
	terminal, script := w.terminal(size), w.pipe(deltacr.InputPort)
	if w.err != nil {
		return nil, w.err
	}
	if _, err := script.WriteContext(context.Background(), startup); err != nil {
		return nil, err
	}
	program.Files, program.Terminal, program.Tag = w.files, true, deltacr.NewID()
	program.Started = func(pid int32) {
		cs.mu.Lock()
		defer cs.mu.Unlock()
		cs.openShell(pid, terminal)
		p, w.ports = cs.shell, []*deltacr.Port{script}
	}
	if err := in.engine.Spawn(program); err != nil {
		return nil, fail(ErrUnavailable, "the shell needs bash, which cannot be started: %v", err)
	}
	return p, nil
}

// Shell starts a line in the persistent shell, once earlier ones have ended. The caller must then call Wait.
func (s *Sandbox) Shell(ctx context.Context, line string, timeout time.Duration) (c *Command, err error) {
	switch {
	case len(line) > maxArguments:
		return nil, fail(ErrLimit, "a line can have %d bytes, not %d", maxArguments, len(line))
	case strings.ContainsRune(line, 0):
		return nil, invalid("the line has a NUL byte")
	case timeout < 0:
		return nil, invalid("the timeout %v is negative", timeout)
	}
	var expired <-chan time.Time
	if timeout > 0 {
		expired = time.After(timeout)
	}
	for start := time.Now(); ; {
		var earlier *Command
		err = s.use(ctx, func(in *instance) error {
			if earlier = in.commands.currentLine(); earlier == nil {
				if c, err = in.submit(line); err == nil {
					c.limit(min(timeout, max(timeout-time.Since(start), 1)))
				}
			}
			return err
		})
		if err != nil || earlier == nil {
			return c, err
		}
		select {
		case <-earlier.ended:
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-expired:
			note := fmt.Sprintf("the line never started, because the shell is still running %.80q", earlier.Command.Line)
			return earlier.commands.endedAtOnce(store.Command{Line: line}, Exit{Code: timedOut, TimedOut: true, Note: note}), nil
		}
	}
}

func (cs *commands) currentLine() *Command {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	for _, c := range cs.running {
		if c.Status != 0 {
			return c
		}
	}
	return nil
}

// unattendedLine warns of a line that a checkpoint has brought back with no caller.
func (cs *commands) unattendedLine() (warning string) {
	if c := cs.currentLine(); c != nil {
		select {
		case <-c.unheard:
			return fmt.Sprintf("the shell is in the middle of %+.80q, and later lines wait for it; to end it, attach and press Ctrl-C", c.Command.Line)
		default:
		}
	}
	return ""
}

func (in *instance) submit(line string) (*Command, error) {
	p, err := in.needShell()
	if err != nil {
		return nil, err
	}
	cs, w := in.commands, wiring{instance: in}
	defer w.close()
	source, stdout, stderr, status := w.pipe(deltacr.InputPort), w.pipe(deltacr.OutputPort), w.pipe(deltacr.OutputPort), w.pipe(deltacr.OutputPort)
	if w.err != nil {
		return nil, w.err
	}
	c := cs.newCommand(store.Command{Line: line})
	c.Pid, c.Stdout, c.Stderr, c.Status, p.tag = p.Pid, stdout.ID, stderr.ID, status.ID, c.ID
	c.pump(stdout, Stdout)
	c.pump(stderr, Stderr)
	// Most lines fit in the pipe, and so are whole in any checkpoint.
	if encoded := shell.Encode(line); len(encoded) <= os.Getpagesize() {
		_, err = source.WriteContext(context.Background(), encoded)
		source.Close()
	} else {
		c.input = source
		go func() {
			defer source.Close()
			_, _ = source.WriteContext(context.Background(), encoded) // the shell runs no line that is cut short
		}()
	}
	cs.add(c)
	if err = cmp.Or(err, p.bash.Submit(w.files[0], w.files[1], w.files[2], w.files[3])); err != nil {
		c.leave()
		cs.end(c, Exit{Code: cannotExecute})
		if errors.Is(err, unix.EBADF) || errors.Is(err, unix.EMFILE) {
			return nil, cmp.Or(in.endShell(p), fail(ErrLimit, "the shell's `ulimit -n` leaves no room for a line, so it has been ended; the next line starts a new one"))
		}
		return nil, err
	}
	w.ports = nil
	go c.awaitStatus(status)
	return c, nil
}

func (in *instance) endShell(p *persistentShell) error {
	if err := p.Signal(unix.SIGKILL); err != nil {
		return err
	}
	in.commands.mu.Lock()
	defer in.commands.mu.Unlock()
	in.commands.shell = nil
	return nil
}

// awaitStatus ends a line when the shell reports on it.
func (c *Command) awaitStatus(status *deltacr.Port) {
	cs := c.commands
	code, reported := shell.ReadStatus(status.File)
	// A rollback must not find the port gone and the line still running, or the other way round.
	cs.sandbox.busy.take()
	defer cs.sandbox.busy.release()
	current := status.Current()
	if status.Close(); !current || cs.sandbox.running.Load() != cs.instance {
		return
	}
	// Without a status, a rollback has gone to the moment just after it, or bash is gone.
	if reported || cs.instance.runsShell(c.Pid) {
		cs.end(c, Exit{Code: int32(code)})
		return
	}
	// The line now ends when that process does, which `exec` may have made another program.
	cs.mu.Lock()
	defer cs.mu.Unlock()
	if cs.running[c.ID] == c {
		c.Status, c.input, cs.shell = 0, nil, nil
	}
}

func (in *instance) runsShell(pid int32) bool {
	argv, _, _ := shell.Program()
	return slices.ContainsFunc(in.engine.List(), func(p deltacr.Summary) bool { return p.Pid == pid && p.Command == strings.Join(argv, " ") })
}

// signalShell treats a signal for a line or an attached terminal as a terminal would: it goes to the
// foreground job. If it is one that ends programs, the rest of a line is given up too.
func (in *instance) signalShell(c *Command, signal unix.Signal) error {
	cs := in.commands
	cs.mu.Lock()
	p := cs.shell
	cs.mu.Unlock()
	if p == nil {
		return nil
	}
	if c.attach == nil && slices.Contains([]unix.Signal{unix.SIGINT, unix.SIGTERM, unix.SIGHUP, unix.SIGQUIT, unix.SIGKILL}, signal) {
		p.tag = c.ID
		if err := p.bash.Abort(); err != nil {
			return err
		}
	}
	return in.engine.SignalForeground(signal, p.Pid)
}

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
