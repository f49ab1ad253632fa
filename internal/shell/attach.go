package shell

import (
	"bytes"
	"context"
	"errors"
	"io"
	"time"
)

var (
	// ErrEnded means that the terminal is gone, with or without its shell.
	ErrEnded = errors.New("the shell's terminal has ended")
	// ErrReplaced means that another Attach has taken over.
	ErrReplaced = errors.New("another terminal has attached to the shell")
)

// attachment is one call of Attach.
type attachment struct {
	output chan []byte
	over   chan struct{} // closed once code and err are set
	code   int
	err    error
}

// Attach shows a prompt on screen, and copies the terminal's output there until the user exits, ctx
// ends, the terminal ends (ErrEnded) or another Attach takes over (ErrReplaced). It never returns
// during a write, but one that blocks holds up the terminal only as long as the attachment lasts. The
// caller writes keys and window sizes to the terminal itself.
func (s *Shell) Attach(ctx context.Context, screen io.Writer) (code int, err error) {
	a := &attachment{output: make(chan []byte), over: make(chan struct{})}
	s.mu.Lock()
	s.detach(0, ErrReplaced)
	s.attached, s.hidden = a, false
	s.mu.Unlock()
	leave := func(err error) {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.attached == a {
			s.detach(0, err)
		}
	}
	defer context.AfterFunc(ctx, func() { leave(ctx.Err()) })()

	s.terminal.wake()
	for {
		select {
		case text := <-a.output:
			if _, err := screen.Write(text); err != nil {
				leave(err)
			}
		case <-s.ended:
			leave(ErrEnded)
		case <-a.over:
			return a.code, a.err
		}
	}
}

// EndInput is for an attached terminal whose keys have run out. It presses Ctrl-D once bash has run what
// was typed, and again if that only ended an unfinished command. The caller ends ctx on detaching.
func (s *Shell) EndInput(ctx context.Context) {
	for presses, pause := 0, firstLook; presses < mostPresses; {
		select {
		case <-ctx.Done():
			return
		case <-s.ended:
			return
		case <-time.After(pause):
		}
		s.mu.Lock()
		attached := s.attached != nil
		s.mu.Unlock()
		if pause = min(2*pause, slowestLook); attached && s.terminal.pressAtPrompt(endOfFileKey) {
			presses, pause = presses+1, pressAgainAfter
		}
	}
}

// Precondition: s.mu is held.
func (s *Shell) detach(code int, err error) {
	if a := s.attached; a != nil {
		a.code, a.err = code, err
		close(a.over)
		s.attached = nil
	}
}

func (s *Shell) display(text []byte) {
	s.mu.Lock()
	a, hidden := s.attached, s.hidden
	s.mu.Unlock()
	if a == nil || hidden || len(text) == 0 {
		return
	}
	select {
	case a.output <- bytes.Clone(text):
	case <-a.over:
	}
}
