package procfs

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

const (
	asChild     = "PROCFS_TEST_CHILD"
	childUmask  = 0o027
	childLocks  = 4321
	childStatus = 7
)

// awkwardNames imitate the syntax of the files in which they appear. Each fits in a task's name.
var awkwardNames = []string{"plain", "a) R 1 (b", ") ) (", " two  spaces ", "x\nPPid:\t9", "\xff\\\t:é", "f (deleted)", "VmFlags: rd"}

func TestMain(m *testing.M) {
	if os.Getenv(asChild) == "" {
		os.Exit(m.Run())
	}
	unix.Umask(childUmask)
	if err := unix.Setrlimit(unix.RLIMIT_LOCKS, &unix.Rlimit{Cur: childLocks, Max: childLocks + 1}); err != nil {
		panic(err)
	}
	fmt.Println("ready")
	_, _ = io.Copy(io.Discard, os.Stdin)
	os.Exit(childStatus)
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// must is for calls whose failure is no finding of the test.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func expect[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s is %#v, want %#v", what, got, want)
	}
}

// child is a copy of the test's program that waits for the end of its input.
type child struct {
	Process
	cmd   *exec.Cmd
	input io.Closer
}

func newChild(t *testing.T, name string, args ...string) *child {
	t.Helper()
	dir := must(filepath.EvalSymlinks(t.TempDir()))
	check(t, errors.Join(os.Chmod(dir, 0o755), os.Chmod(filepath.Dir(dir), 0o755))) // for children of other users
	program := filepath.Join(dir, name)
	check(t, os.WriteFile(program, must(os.ReadFile("/proc/self/exe")), 0o700))
	check(t, os.Chmod(program, 0o755))
	cmd := exec.Command(program, args...)
	cmd.Env, cmd.Stderr, cmd.SysProcAttr = []string{asChild + "=1"}, os.Stderr, &syscall.SysProcAttr{}
	return &child{cmd: cmd}
}

func (c *child) start(t *testing.T) *child {
	t.Helper()
	c.input = must(c.cmd.StdinPipe())
	output := must(c.cmd.StdoutPipe())
	check(t, c.cmd.Start())
	t.Cleanup(func() { _, _ = c.cmd.Process.Kill(), c.cmd.Wait() })
	c.Process = Process(c.cmd.Process.Pid)
	must(bufio.NewReader(output).ReadString('\n'))
	return c
}

func (c *child) pid() int { return int(c.Process) }

// await returns once the child has stopped or exited, and leaves it unreaped.
func (c *child) await(t *testing.T, event int) {
	t.Helper()
	check(t, unix.Waitid(unix.P_PID, c.pid(), &unix.Siginfo{}, event|unix.WNOWAIT, nil))
}

func (c *child) stop(t *testing.T) {
	t.Helper()
	check(t, c.cmd.Process.Signal(unix.SIGSTOP))
	c.await(t, unix.WSTOPPED)
}
