package shell_test

import (
	"context"
	"errors"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/deltabox/deltabox/internal/shell"
)

// user is a person attached to the shell.
type user struct {
	*bash
	leave context.CancelFunc
	ended chan ending

	mu     sync.Mutex
	screen string // not yet expected
}

type ending struct {
	code int
	err  error
}

func (b *bash) attach() *user {
	b.Helper()
	ctx, cancel := context.WithCancel(b.Context())
	u := &user{bash: b, leave: cancel, ended: make(chan ending, 1)}
	go func(s *shell.Shell) {
		code, err := s.Attach(ctx, u)
		u.ended <- ending{code, err}
	}(b.Shell)
	u.expect("# ")
	return u
}

func (u *user) Write(text []byte) (int, error) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.screen += string(text)
	return len(text), nil
}

func (u *user) press(keys string) {
	_, err := u.master.WriteString(keys)
	u.check(err)
}

// expect waits for text, and returns what came before it.
func (u *user) expect(text string) (before string) {
	u.Helper()
	u.until(text, func() bool {
		u.mu.Lock()
		defer u.mu.Unlock()
		earlier, later, found := strings.Cut(u.screen, text)
		if found {
			before, u.screen = earlier, later
		}
		return found
	})
	return before
}

func (u *user) expectEnd(code int, err error) {
	u.Helper()
	select {
	case got := <-u.ended:
		if got.code != code || !errors.Is(got.err, err) {
			u.Errorf("Attach returned %d, %v; want %d, %v", got.code, got.err, code, err)
		}
	case <-time.After(patience):
		u.Fatal("Attach did not return")
	}
}

func TestDetach(t *testing.T) {
	b := start(t)
	b.prints(`v=6`, "")
	for _, c := range []struct {
		keys string
		code int
	}{
		{"v=$((v * 7)); exit 3; v=no\r", 3},
		{"exit\r", 0},
		{"\x04", 0},
		{"false\rexit\r", 1},
		{"(exit 4)\r\x04", 4},
		{"set -e; false; v=no\rexit 5\r", 5},
		{"set -o vi; PROMPT_COMMAND=:\rexit 6\r", 6},
		{"\x04", 0},
	} {
		u := b.attach()
		// Ctrl-D typed ahead of a prompt is lost in the change of modes.
		if before, found := strings.CutSuffix(c.keys, "\r\x04"); found {
			u.press(before + "\r")
			u.expect("\n")
			u.expect("# ")
			c.keys = "\x04"
		}
		u.press(c.keys)
		u.expectEnd(c.code, nil)
		b.prints(`echo $v`, "42\n")
	}
}

func TestAttachEnds(t *testing.T) {
	b := start(t)
	first := b.attach()
	second := b.attach()
	first.expectEnd(0, shell.ErrReplaced)
	second.leave()
	second.expectEnd(0, context.Canceled)
	third := b.attach()
	third.press("kill -KILL $$\r")
	third.expectEnd(0, shell.ErrEnded)
}

// stuckScreen blocks in its first write until released.
type stuckScreen struct{ entered, released chan struct{} }

func (s stuckScreen) Write([]byte) (int, error) {
	close(s.entered)
	<-s.released
	return 0, errors.New("the screen is gone")
}

func TestStuckScreenLetsGo(t *testing.T) {
	b := start(t)
	screen := stuckScreen{make(chan struct{}), make(chan struct{})}
	defer close(screen.released)
	ctx, cancel := context.WithCancel(t.Context())
	go func() { _, _ = b.Attach(ctx, screen) }()
	<-screen.entered
	l := b.submit(`seq 100000 >/dev/tty; echo done`)
	cancel()
	if got := l.wait(); got != (result{stdout: "done\n"}) {
		t.Errorf("got %+v", got)
	}
}

func TestLinesDoNotDisturbTheUser(t *testing.T) {
	for _, mode := range []string{"emacs", "vi"} {
		t.Run(mode, func(t *testing.T) {
			b := start(t)
			b.prints(`set -o `+mode+`; PS1='above\n# '`, "")
			u := b.attach()
			u.press("echo $((40+))\x1b[D\x1b[D")
			u.expect("+))")
			b.prints(`echo secret`, "secret\n")
			if got := b.submit(`exit 3`).wait(); got.status != 3 {
				t.Errorf("got %+v", got)
			}
			u.press("2\r")
			if seen := u.expect("42\r\n"); strings.Count(seen, "\n") != 1 || strings.Contains(seen, "secret") || strings.Contains(seen, "777") {
				t.Errorf("the screen got %q", seen)
			}
			b.prints(`history`, "    1  echo $((40+2))\n")
		})
	}
}

func TestLineWaitsForTheUser(t *testing.T) {
	for name, c := range map[string]struct{ first, sign, rest string }{
		"program":      {"sh -c 'echo rea\"\"dy; head -n 1 >got'; v=$(<got)\r", "ready", "typed\r"},
		"raw program":  {"bash -c 'read -ep \"rea\"\"dy\" v; echo \"$v\" >got'; v=$(<got)\r", "ready", "typed\r"},
		"read":         {"read -rsn 5 -p rea''dy v\r", "ready", "typed"},
		"read -e":      {"read -ep rea''dy v\r", "ready", "typed\r"},
		"continuation": {"v=ty\\\r", "> ", "ped\r"},
	} {
		t.Run(name, func(t *testing.T) {
			b := start(t)
			u := b.attach()
			u.press(c.first)
			u.expect(c.sign)
			l := b.submit(`echo "$v"`)
			// This only gives a wrongly sent key its chance.
			time.Sleep(20 * time.Millisecond)
			u.press(c.rest)
			if got := l.wait(); got != (result{stdout: "typed\n"}) {
				t.Errorf("got %+v", got)
			}
		})
	}
}

func TestAbandonedCommandIsDropped(t *testing.T) {
	b := start(t)
	u := b.attach()
	u.press("v=half\\\r")
	u.expect("> ")
	u.leave()
	u.expectEnd(0, context.Canceled)
	b.prints(`echo "$v"`, "\n")
}

func TestTypedPromptCommand(t *testing.T) {
	b := start(t)
	u := b.attach()
	u.press("PS1='new''er' PROMPT_COMMAND='seen=$?'\r")
	u.expect("newer")
	b.prints(`:`, "")
	u.press("(exit 7)\recho saw $seen\r")
	u.expect("saw 7")
}
