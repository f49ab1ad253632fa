package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	v1 "github.com/deltabox/deltabox/api/deltabox/v1"
	"github.com/deltabox/deltabox/client"
)

// startGrace is how long a signal waits for the command that it is meant for.
const startGrace = 200 * time.Millisecond

// foreground makes a command in a sandbox behave as if it were this process.
type foreground struct {
	start    func(context.Context) (*client.Running, error)
	terminal bool
	// detachOnSignal spares the persistent shell a signal that was sent to its viewer.
	detachOnSignal bool
}

func (f foreground) run(cmd *cobra.Command) error {
	exit, err := f.wait(cmd.Context())
	if errors.Is(err, syscall.EPIPE) {
		return exitStatus(128 + syscall.SIGPIPE)
	} else if err != nil {
		return err
	}
	if exit.Note != "" {
		warn(cmd, exit.Note)
	}
	return exitStatus(exit.Code)
}

func (f foreground) wait(ctx context.Context) (*v1.Exit, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	signals := make(chan os.Signal, 8)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM)
	defer signal.Stop(signals)
	if f.terminal {
		// Dying of SIGHUP or SIGPIPE would leave the terminal raw.
		signal.Notify(signals, syscall.SIGWINCH, syscall.SIGHUP)
		survivePipes()
	}
	if f.terminal && stdinIsTerminal() {
		stdin := int(os.Stdin.Fd())
		cooked, err := term.MakeRaw(stdin)
		if err != nil {
			return nil, fmt.Errorf("put the terminal in raw mode: %w", err)
		}
		defer func() { _ = term.Restore(stdin, cooked) }()
	}

	started := make(chan *client.Running, 1)
	go f.forward(ctx, signals, started, cancel)
	running, err := f.start(ctx)
	if err != nil {
		return nil, err
	}
	started <- running
	return running.Wait()
}

// forward passes signals on, and gives the command up when one cannot be.
func (f foreground) forward(ctx context.Context, signals <-chan os.Signal, started <-chan *client.Running, giveUp context.CancelCauseFunc) {
	var running *client.Running
	for {
		var received syscall.Signal
		select {
		case <-ctx.Done():
			return
		case s := <-signals:
			received = s.(syscall.Signal)
		}
		if running == nil {
			select {
			case running = <-started:
			case <-time.After(startGrace):
			}
		}
		switch {
		case received == syscall.SIGWINCH:
			if running != nil {
				_ = running.Resize(ctx, terminalSize())
			}
		case running == nil, f.detachOnSignal, running.Signal(ctx, received) != nil:
			giveUp(exitStatus(128 + received))
		}
	}
}

func stdinIsTerminal() bool { return term.IsTerminal(int(os.Stdin.Fd())) }

func terminalSize() *v1.TerminalSize {
	for _, f := range []*os.File{os.Stdin, os.Stdout, os.Stderr} {
		if columns, rows, err := term.GetSize(int(f.Fd())); err == nil && rows > 0 && columns > 0 {
			return &v1.TerminalSize{Rows: uint32(rows), Columns: uint32(columns)}
		}
	}
	return &v1.TerminalSize{Rows: 24, Columns: 80}
}
