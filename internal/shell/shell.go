// Package shell drives a sandbox's persistent bash.
//
// A line is bash source that runs at the shell's top level, with pipes for its output and status. The
// same shell reads its terminal, to which a user can attach. It may be checkpointed at any instant, so
// all lasting state is inside bash (startup.sh), and a new Shell can take over at any time.
package shell

import (
	_ "embed"
	"errors"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

//go:embed startup.sh
var startupSource string

// Program says how to start the shell, as session leader on a new controlling terminal (descriptors
// 0 to 2). argv[0] is looked up on PATH, and env is added to PATH, HOME, HOSTNAME and LANG. The caller
// makes startup readable on descriptor 3, as a pipe whose write end is closed.
func Program() (argv, env []string, startup []byte) {
	argv = []string{"bash", "--norc", "-i"}
	env = []string{
		"TERM=xterm-256color",
		"HISTFILE=",
		// --rcfile would open the pipe by a path, which its owner and mode may forbid.
		`PROMPT_COMMAND=read -r -N 65536 -u 3 __deltabox_startup; eval "$__deltabox_startup"`,
	}
	return argv, env, []byte(startupSource)
}

// Host reaches the bash process. It is used only during Submit and Abort, on the caller's goroutine.
type Host interface {
	// Lend puts duplicates of files into bash at the given descriptors, replacing what is there, with
	// close-on-exec set. Bash sees all of them arrive at once.
	Lend(files map[int]*os.File) error
	// Signal signals bash itself.
	Signal(unix.Signal) error
}

// Shell is the daemon's end of one bash. Its methods may be called concurrently.
type Shell struct {
	terminal terminal
	host     Host
	ended    chan struct{} // closed once the terminal has ended

	mu       sync.Mutex
	waiting  *waitingLine
	attached *attachment
	hidden   bool // the terminal's output is our own plumbing
}

// Open takes charge of a bash in any state, through the non-blocking master of its terminal. It drains
// the terminal until that ends or the caller closes it.
func Open(master *os.File, host Host) *Shell {
	s := &Shell{terminal: terminal{master}, host: host, ended: make(chan struct{})}
	go s.drain()
	return s
}

// Ended is closed once the terminal has ended.
func (s *Shell) Ended() <-chan struct{} { return s.ended }

// Wake has bash run a line that is waiting, if it is at a prompt. It is for a line that a rollback has
// brought back, which Submit knows nothing of.
func (s *Shell) Wake() { s.terminal.wake() }

func (s *Shell) drain() {
	defer close(s.ended)
	var markers markerScanner
	buffer := make([]byte, 32<<10)
	for pause := firstLook; ; {
		n, err := s.terminal.master.Read(buffer)
		markers.scan(buffer[:n], s.display, s.obey)
		// A program that bash has become may hold no descriptor of the terminal, and would still die with it.
		if errors.Is(err, unix.EIO) && s.terminal.hasShell() {
			time.Sleep(pause)
			pause = min(2*pause, slowestLook)
		} else if err != nil {
			return
		}
	}
}

func (s *Shell) obey(m marker) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch m.kind {
	case markHide, markShow:
		s.hidden = m.kind == markHide
	case markDetach:
		s.detach(m.status, nil)
	case markUnfinished:
		// Nobody is there to finish the command, and the line would wait for ever.
		if s.attached == nil && s.waiting != nil && s.waiting.unclaimed() {
			s.terminal.press(interruptKey)
		}
	}
	if s.waiting != nil {
		s.waiting.stir()
	}
}
