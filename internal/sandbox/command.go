package sandbox

import (
	"context"
	"errors"
	"io"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/deltabox/deltabox/internal/deltacr"
	"github.com/deltabox/deltabox/internal/store"
)

// Exit is how a command ended.
type Exit struct {
	Code                 int32
	TimedOut, RolledBack bool
	Note                 string
}

// Exit codes, as shells and timeout(1) have them.
const (
	timedOut      = 124
	cannotExecute = 126
	noSuchProgram = 127
	killed        = 128 + int32(unix.SIGKILL)
)

var rolledBack = Exit{Code: killed, RolledBack: true, Note: "a rollback removed the command"}

// Stream names an output.
type Stream int

// A terminal's output is all Stdout.
const (
	Stdout Stream = iota
	Stderr
)

// Command is a program or a line that has been started.
type Command struct {
	// Running and the next fields are guarded by commands.mu. ID and Pid never change.
	store.Running
	place    int // in the history, from 1
	input    *deltacr.Port
	pumps    []*pump
	timedOut bool
	exit     Exit
	// inputEnded says that the caller has sent all its input, and midLine that it has left a line open.
	inputEnded, midLine bool

	commands *commands
	ended    chan struct{}
	output   chan chunk
	// unheard is closed once nobody wants the output.
	unheard chan struct{}
	leave   func()
	// attach is set if the command stands for a terminal that is attached to the shell.
	attach  func(context.Context, io.Writer) (Exit, error)
	endKeys func(context.Context)
}

type chunk struct {
	stream Stream
	data   []byte
}

func (cs *commands) newCommand(record store.Command) *Command {
	c := &Command{
		Running:  store.Running{ID: deltacr.NewID(), Command: record},
		commands: cs, ended: make(chan struct{}), output: make(chan chunk), unheard: make(chan struct{}),
	}
	c.leave = sync.OnceFunc(func() { close(c.unheard) })
	return c
}

// endedAtOnce stands for a command that never started.
func (cs *commands) endedAtOnce(record store.Command, exit Exit) *Command {
	c := cs.newCommand(record)
	// A checkpoint must not find it running.
	cs.mu.Lock()
	defer cs.mu.Unlock()
	cs.running[c.ID] = c
	cs.endLocked(c, exit)
	return c
}

// Detach lets the command run on with nobody waiting. It returns its exit if it could not be started.
func (c *Command) Detach() *Exit {
	if c.leave(); c.Pid == 0 {
		return &c.exit
	}
	return nil
}

// Wait passes on the command's output until it ends. If ctx ends or emit fails, the command is killed.
func (c *Command) Wait(ctx context.Context, emit func(Stream, []byte) error) (Exit, error) {
	if c.attach != nil {
		return c.attach(ctx, screen(emit))
	}
	defer c.leave()
	for ended, drained := c.ended, (<-chan struct{})(nil); ; {
		var err error
		select {
		case next := <-c.output:
			err = emit(next.stream, next.data)
		case <-ended:
			ended, drained = nil, c.drain()
		case <-drained:
			return c.exit, nil
		case <-ctx.Done():
			err = ctx.Err()
		}
		if err != nil {
			if ended != nil {
				go c.kill()
			}
			return Exit{}, err
		}
	}
}

type screen func(Stream, []byte) error

func (s screen) Write(data []byte) (int, error) { return len(data), s(Stdout, data) }

// limit kills the command if it is still running after a while. Zero is no limit.
func (c *Command) limit(timeout time.Duration) {
	c.commands.mu.Lock()
	defer c.commands.mu.Unlock()
	c.limitLocked(timeout)
}

func (c *Command) limitLocked(timeout time.Duration) {
	if c.Timeout = timeout; timeout == 0 {
		return
	}
	go func() {
		select {
		case <-c.ended:
		case <-time.After(timeout):
			c.commands.mu.Lock()
			c.timedOut = true
			c.commands.mu.Unlock()
			c.kill()
		}
	}()
}

const (
	killInterval = 100 * time.Millisecond
	// abortLimit is how long the shell gets to give up a line before it is killed too.
	abortLimit = 2 * time.Second
)

// kill ends the command and all that it has started.
func (c *Command) kill() {
	for start := time.Now(); ; {
		if !c.killOnce(time.Since(start) > abortLimit) {
			return
		}
		select {
		case <-c.ended:
			return
		case <-time.After(killInterval):
		}
	}
}

func (c *Command) killOnce(shellToo bool) (again bool) {
	cs := c.commands
	cs.sandbox.busy.take()
	defer cs.sandbox.busy.release()
	cs.mu.Lock()
	running, shell, isLine := cs.running[c.ID] == c, cs.shell, c.Status != 0
	cs.mu.Unlock()
	if !running || cs.sandbox.running.Load() != cs.instance {
		return false
	}
	// A failure here is tried again, and a command outlives neither its init nor its instance.
	engine, spared := cs.instance.engine, int32(0)
	if isLine && shell != nil && !shellToo {
		spared, shell.tag = shell.Pid, c.ID
		_ = shell.bash.Abort()
	}
	const passes = 20
	for range passes {
		if found, _ := engine.KillTagged(c.ID, spared); !found {
			break
		}
	}
	if spared == 0 {
		_ = engine.Signal(unix.SIGKILL, c.Pid) // it may have changed its tag
	}
	return true
}

// Input is what a caller sends to a running command.
type Input struct {
	Data   []byte
	Close  bool
	Resize *unix.Winsize
	Signal unix.Signal
}

// Input feeds, resizes or signals a command. It returns once the command's pipe or terminal has the data.
func (s *Sandbox) Input(ctx context.Context, id uint64, input Input) error {
	if input.Signal < 0 || input.Signal > 64 {
		return invalid("%d is not a signal", input.Signal)
	}
	c, port := s.findCommand(id)
	if c == nil {
		return notFound("%s has no running command %d", s.Name, id)
	}
	c.commands.instance.pages.Warm()
	if input.Resize != nil && port != nil && port.Kind == deltacr.TerminalPort {
		if err := port.Resize(*input.Resize); err != nil {
			return err
		}
	}
	if err := c.feed(ctx, port, input); err != nil || input.Signal == 0 {
		return err
	}
	return s.use(ctx, func(in *instance) error {
		if found, _ := s.findCommand(id); found != c {
			return nil
		}
		if c.Status == 0 && c.attach == nil {
			return in.engine.Signal(input.Signal, -c.Pid)
		}
		return in.signalShell(c, input.Signal)
	})
}

func (s *Sandbox) findCommand(id uint64) (*Command, *deltacr.Port) {
	in := s.running.Load()
	if in == nil {
		return nil, nil
	}
	cs := in.commands
	cs.mu.Lock()
	defer cs.mu.Unlock()
	if c := cs.attached[id]; c != nil {
		return c, c.input
	} else if c = cs.running[id]; c == nil || c.Status != 0 {
		return c, nil
	}
	return cs.running[id], cs.running[id].input
}

func (c *Command) feed(ctx context.Context, port *deltacr.Port, input Input) error {
	if port == nil {
		if len(input.Data) > 0 {
			return invalid("command %d takes no input", c.ID)
		}
		return nil
	}
	data, midLine := input.Data, c.noteInput(input)
	if input.Close && port.Kind == deltacr.TerminalPort && c.attach == nil {
		// Ctrl-D ends the input only at the start of a line. Elsewhere it ends the line.
		const endOfFile = 4
		if data = append(data, endOfFile); midLine {
			data = append(data, endOfFile)
		}
	} else if input.Close && c.attach != nil && midLine {
		data = append(data, '\r')
	}
	if _, err := port.WriteContext(ctx, data); errors.Is(err, unix.EPIPE) || errors.Is(err, os.ErrClosed) {
		return fail(ErrUnavailable, "command %d has closed its input", c.ID)
	} else if err != nil {
		return err
	}
	if input.Close && port.Kind == deltacr.InputPort {
		port.Close()
	} else if input.Close && c.attach != nil {
		c.endKeys(ctx)
	}
	return nil
}

func (c *Command) noteInput(input Input) (midLine bool) {
	c.commands.mu.Lock()
	defer c.commands.mu.Unlock()
	if n := len(input.Data); n > 0 {
		c.midLine = input.Data[n-1] != '\n' && input.Data[n-1] != '\r'
	}
	c.inputEnded = c.inputEnded || input.Close
	return c.midLine
}
