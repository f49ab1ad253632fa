package server

import (
	"context"
	"errors"

	"connectrpc.com/connect"
	"golang.org/x/sys/unix"

	v1 "github.com/deltabox/deltabox/api/deltabox/v1"
	"github.com/deltabox/deltabox/internal/sandbox"
)

// maxCollected is how much of each stream Run keeps.
const maxCollected = 16 << 20

type events = connect.ServerStream[v1.CommandEvent]

func invalid(message string) error {
	return connect.NewError(connect.CodeInvalidArgument, errors.New(message))
}

func (s *service) startExec(ctx context.Context, request *v1.ExecRequest) (*sandbox.Command, error) {
	box, err := s.fleet.Find(request.Sandbox)
	if err != nil {
		return nil, err
	}
	return box.Exec(ctx, sandbox.ExecSpec{
		Argv: request.Argv, Env: request.Env, Dir: request.Dir, User: request.User, Stdin: request.Stdin,
		Terminal: windowSize(request.Terminal), Detach: request.Detach, Timeout: request.Timeout.AsDuration(),
	})
}

func (s *service) startShell(ctx context.Context, request *v1.ShellRequest) (*sandbox.Command, error) {
	box, err := s.fleet.Find(request.Sandbox)
	switch {
	case err != nil:
		return nil, err
	case request.Attach == nil:
		return box.Shell(ctx, request.Line, request.Timeout.AsDuration())
	case request.Line != "" || request.Timeout != nil:
		return nil, invalid("an attached terminal takes neither a line nor a timeout")
	}
	return box.Attach(ctx, *windowSize(request.Attach))
}

func windowSize(size *v1.TerminalSize) *unix.Winsize {
	if size == nil {
		return nil
	}
	return &unix.Winsize{Row: uint16(min(size.Rows, 1<<16-1)), Col: uint16(min(size.Columns, 1<<16-1))}
}

func (s *service) Exec(ctx context.Context, request *v1.ExecRequest, stream *events) error {
	c, err := s.startExec(ctx, request)
	if err != nil {
		return err
	} else if !request.Detach {
		return follow(ctx, c, stream)
	}
	exit := c.Detach()
	if err := sendStarted(c, stream); err != nil || exit == nil {
		return err
	}
	return sendExit(*exit, stream)
}

func (s *service) Shell(ctx context.Context, request *v1.ShellRequest, stream *events) error {
	c, err := s.startShell(ctx, request)
	if err != nil {
		return err
	}
	return follow(ctx, c, stream)
}

func follow(ctx context.Context, c *sandbox.Command, stream *events) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if sendStarted(c, stream) != nil {
		cancel() // so that Wait kills the command
	}
	exit, err := c.Wait(ctx, func(which sandbox.Stream, data []byte) error {
		if which == sandbox.Stderr {
			return stream.Send(&v1.CommandEvent{Event: &v1.CommandEvent_Stderr{Stderr: data}})
		}
		return stream.Send(&v1.CommandEvent{Event: &v1.CommandEvent_Stdout{Stdout: data}})
	})
	if err != nil {
		return err
	}
	return sendExit(exit, stream)
}

func sendStarted(c *sandbox.Command, stream *events) error {
	return stream.Send(&v1.CommandEvent{Event: &v1.CommandEvent_Started{Started: &v1.Started{Command: c.ID, Pid: c.Pid}}})
}

func sendExit(exit sandbox.Exit, stream *events) error {
	return stream.Send(&v1.CommandEvent{Event: &v1.CommandEvent_Exited{Exited: exitMessage(exit)}})
}

func exitMessage(exit sandbox.Exit) *v1.Exit {
	return &v1.Exit{Code: exit.Code, TimedOut: exit.TimedOut, RolledBack: exit.RolledBack, Note: validText(exit.Note)}
}

func (s *service) Run(ctx context.Context, request *v1.RunRequest) (*v1.RunResponse, error) {
	c, err := s.startRun(ctx, request)
	if err != nil {
		return nil, err
	}
	response := new(v1.RunResponse)
	if request.GetExec().GetDetach() {
		if exit := c.Detach(); exit != nil {
			response.Exit = exitMessage(*exit)
		}
		return response, nil
	}
	exit, err := c.Wait(ctx, func(which sandbox.Stream, data []byte) error {
		collected := &response.Stdout
		if which == sandbox.Stderr {
			collected = &response.Stderr
		}
		room := maxCollected - len(*collected)
		*collected, response.Truncated = append(*collected, data[:min(len(data), room)]...), response.Truncated || len(data) > room
		return nil
	})
	response.Exit = exitMessage(exit)
	return response, err
}

func (s *service) startRun(ctx context.Context, request *v1.RunRequest) (*sandbox.Command, error) {
	exec, shell := request.GetExec(), request.GetShell()
	switch {
	case exec == nil && shell == nil:
		return nil, invalid("the request has neither exec nor shell")
	case len(request.Stdin) > 0 && (exec == nil || exec.Detach):
		return nil, invalid("only an exec that is not detached takes stdin")
	case shell.GetAttach() != nil:
		return nil, invalid("attaching needs the Shell stream")
	case shell != nil:
		return s.startShell(ctx, shell)
	}
	exec.Stdin = len(request.Stdin) > 0
	c, err := s.startExec(ctx, exec)
	if err == nil && exec.Stdin {
		// A command need not read all its input.
		go func() {
			_, _ = s.Input(ctx, &v1.InputRequest{Sandbox: exec.Sandbox, Command: c.ID, Data: request.Stdin, Close: true})
		}()
	}
	return c, err
}

func (s *service) Input(ctx context.Context, request *v1.InputRequest) (*v1.InputResponse, error) {
	box, err := s.fleet.Find(request.Sandbox)
	if err != nil {
		return nil, err
	}
	input := sandbox.Input{Data: request.Data, Close: request.Close, Resize: windowSize(request.Resize), Signal: unix.Signal(request.Signal)}
	return new(v1.InputResponse), box.Input(ctx, request.Command, input)
}
