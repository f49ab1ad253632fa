package client

import (
	"context"
	"fmt"
	"io"
	"syscall"

	"connectrpc.com/connect"

	v1 "github.com/deltabox/deltabox/api/deltabox/v1"
)

type events = connect.ServerStreamForClient[v1.CommandEvent]

// Running is a command whose input and output are being streamed. It stays connected over a
// rollback that keeps its processes.
type Running struct {
	sandbox *Sandbox
	started *v1.Started
	done    chan struct{}
	exit    *v1.Exit
	err     error
}

// Pid returns the command's pid as the sandbox sees it.
func (r *Running) Pid() int { return int(r.started.GetPid()) }

// Wait returns once the command has ended and its output is written. A Read of its Stdin may still
// be blocked then.
func (r *Running) Wait() (*v1.Exit, error) {
	<-r.done
	return r.exit, r.err
}

// Signal sends a signal to the command's process group.
func (r *Running) Signal(ctx context.Context, signal syscall.Signal) error {
	return r.input(ctx, &v1.InputRequest{Signal: int32(signal)})
}

// Resize changes the size of the command's terminal.
func (r *Running) Resize(ctx context.Context, size *v1.TerminalSize) error {
	return r.input(ctx, &v1.InputRequest{Resize: size})
}

func (r *Running) input(ctx context.Context, request *v1.InputRequest) error {
	request.Sandbox, request.Command = r.sandbox.name, r.started.GetCommand()
	_, err := r.sandbox.client.api.Input(ctx, request)
	return translate(err)
}

func (s *Sandbox) follow(ctx context.Context, stdin io.Reader, stdout, stderr io.Writer, open func(context.Context) (*events, error)) (*Running, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	stream, err := open(ctx)
	if err != nil {
		cancel(nil)
		return nil, translate(err)
	}
	if !stream.Receive() {
		defer cancel(nil)
		defer stream.Close()
		return nil, cutShort(ctx, stream)
	}
	r := &Running{sandbox: s, started: stream.Msg().GetStarted(), done: make(chan struct{})}
	if stdin != nil {
		go r.feed(ctx, stdin, cancel)
	}
	go func() {
		r.exit, r.err = relay(ctx, stream, stdout, stderr)
		cancel(nil)
		_ = stream.Close()
		close(r.done)
	}()
	return r, nil
}

// feed aborts the command if stdin fails, since it would take a part of its input for the whole.
func (r *Running) feed(ctx context.Context, stdin io.Reader, abort context.CancelCauseFunc) {
	buffer := make([]byte, chunkSize)
	for {
		n, err := stdin.Read(buffer)
		if err != nil && err != io.EOF {
			abort(fmt.Errorf("read the command's input: %w", err))
			return
		}
		// A command that has ended or closed its input refuses more, and its exit tells the rest.
		if r.input(ctx, &v1.InputRequest{Data: buffer[:n], Close: err != nil}) != nil || err != nil {
			return
		}
	}
}

// relay handles the event that the stream has just received and all later ones.
func relay(ctx context.Context, stream *events, stdout, stderr io.Writer) (exit *v1.Exit, err error) {
	for more := true; more; more = stream.Receive() {
		switch event := stream.Msg().Event.(type) {
		case *v1.CommandEvent_Stdout:
			err = emit(stdout, event.Stdout)
		case *v1.CommandEvent_Stderr:
			err = emit(stderr, event.Stderr)
		case *v1.CommandEvent_Exited:
			exit = event.Exited
		}
		if err != nil {
			return nil, fmt.Errorf("pass on the command's output: %w", err)
		}
	}
	if exit == nil {
		return nil, cutShort(ctx, stream)
	}
	return exit, nil
}

func emit(w io.Writer, data []byte) (err error) {
	if w != nil {
		_, err = w.Write(data)
	}
	return err
}

func cutShort(ctx context.Context, stream *events) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if err := stream.Err(); err != nil {
		return translate(err)
	}
	return &failure{ErrNoDaemon, "the daemon ended the command's stream without an exit status"}
}
