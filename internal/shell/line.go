package shell

import (
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/deltabox/deltabox/internal/kernel"
)

// Where startup.sh finds a waiting line.
const (
	ticketFD = 241 + iota
	sourceFD
	stdoutFD
	stderrFD
	statusFD
)

const (
	// abortSignal is ignored by default, so it harms neither a bash that is starting nor its successor.
	abortSignal = unix.SIGURG
	// abortedStatus is what Ctrl-C gives.
	abortedStatus = 130

	// Markers announce most prompts, so looking for one on a timer is the exception.
	firstLook, slowestLook = time.Millisecond, 50 * time.Millisecond
	// Readline can swallow the key, as at a question from completion.
	pressAgainAfter, mostPresses = 250 * time.Millisecond, 4
)

// waitingLine is a line that bash has not begun.
type waitingLine struct {
	// ticket is a pipe with one byte in it. Bash reads that to begin the line and Abort to cancel it, so
	// exactly one of them succeeds.
	ticket    int
	status    int // our copy of the status pipe
	cancelled bool
	stirred   chan struct{}
}

// Submit starts a line, and returns without waiting for bash. source is the read end of a pipe to which
// the caller writes Encode(line); the others are write ends. All four become blocking. The caller closes
// its copies, and submits no other line until status has given a status or ended.
func (s *Shell) Submit(source, stdout, stderr, status *os.File) error {
	files := map[int]*os.File{sourceFD: source, stdoutFD: stdout, stderrFD: stderr, statusFD: status}
	for _, file := range files {
		if err := unix.SetNonblock(int(file.Fd()), false); err != nil {
			return fmt.Errorf("prepare the line's pipes: %w", err)
		}
	}
	line, err := newWaitingLine(status)
	if err != nil {
		return fmt.Errorf("prepare the line's pipes: %w", err)
	}
	if err := line.lend(s.host, files); err != nil {
		line.close()
		return fmt.Errorf("pass the line to the shell: %w", err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stopWaiting()
	s.waiting = line
	go s.announce(line)
	return nil
}

// Abort makes bash give up the current line, whose status is then 130. Bash notices once its foreground
// child has ended, so the caller kills the line's processes, and repeats both until the status arrives.
// A line that has not begun never will, and has its status by the second call.
func (s *Shell) Abort() error {
	s.cancelWaiting()
	err := s.host.Signal(abortSignal)
	// Bash is at a prompt with no status given if it has dropped a line that replaced PROMPT_COMMAND.
	s.terminal.wake()
	return err
}

func (s *Shell) cancelWaiting() {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch line := s.waiting; {
	case line == nil:
	case line.cancelled:
		// Bash is busy with something else. It had the first chance to answer because it closes the
		// line's descriptors when it does, which must not coincide with the next Submit.
		_, _ = unix.Write(line.status, fmt.Appendln(nil, abortedStatus))
		s.stopWaiting()
	default:
		n, _ := unix.Read(line.ticket, make([]byte, 1))
		line.cancelled = n == 1
	}
}

// announce wakes bash for a line as soon as it is at a prompt.
func (s *Shell) announce(line *waitingLine) {
	var pressed time.Time
	presses := 0
	for pause := firstLook; s.stillWaiting(line); pause = min(2*pause, slowestLook) {
		if presses < mostPresses && time.Since(pressed) > pressAgainAfter && s.terminal.wake() {
			pressed = time.Now()
			presses++
		}
		select {
		case <-line.stirred:
		case <-time.After(pause):
		}
	}
}

func (s *Shell) stillWaiting(line *waitingLine) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.waiting != line {
		return false
	}
	if begun := !line.cancelled && !line.unclaimed(); begun || !s.terminal.hasShell() {
		s.stopWaiting()
	}
	return s.waiting != nil
}

// Precondition: s.mu is held.
func (s *Shell) stopWaiting() {
	if s.waiting != nil {
		s.waiting.close()
		s.waiting = nil
	}
}

func newWaitingLine(status *os.File) (*waitingLine, error) {
	var ticket [2]int
	if err := unix.Pipe2(ticket[:], unix.O_CLOEXEC); err != nil {
		return nil, err
	}
	defer unix.Close(ticket[1])
	line := &waitingLine{ticket: ticket[0], stirred: make(chan struct{}, 1)}
	_, err := unix.Write(ticket[1], []byte{'1'})
	if err == nil {
		line.status, err = unix.FcntlInt(status.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	}
	if err != nil {
		unix.Close(ticket[0])
		return nil, err
	}
	return line, nil
}

func (l *waitingLine) lend(host Host, files map[int]*os.File) error {
	ticket, err := unix.FcntlInt(uintptr(l.ticket), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return err
	}
	files[ticketFD] = os.NewFile(uintptr(ticket), "ticket")
	defer files[ticketFD].Close()
	return host.Lend(files)
}

func (l *waitingLine) unclaimed() bool { return kernel.Ready(l.ticket, unix.POLLIN) }

// stir has announce look again.
func (l *waitingLine) stir() {
	select {
	case l.stirred <- struct{}{}:
	default:
	}
}

func (l *waitingLine) close() {
	unix.Close(l.ticket)
	unix.Close(l.status)
	l.stir()
}
