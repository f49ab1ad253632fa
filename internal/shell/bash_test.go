package shell_test

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/creack/pty"
	"golang.org/x/sys/unix"

	"github.com/deltabox/deltabox/internal/procfs"
	"github.com/deltabox/deltabox/internal/ptrace"
	"github.com/deltabox/deltabox/internal/shell"
)

// patience only turns a hang into a failure.
const patience = 20 * time.Second

// bash is a local shell, and its Host. DELTABOX_TEST_BASH names another version to test.
type bash struct {
	testing.TB
	*shell.Shell
	pid    int
	dir    string
	master *os.File
}

func start(t testing.TB) *bash {
	t.Helper()
	if os.Geteuid() != 0 {
		t.Skip("lending descriptors needs root")
	}
	argv, env, startup := shell.Program()
	b := &bash{TB: t, dir: t.TempDir()}
	source, sink := b.pipe()
	_, err := sink.Write(startup)
	b.check(cmp.Or(err, sink.Close()))
	program := exec.Command(cmp.Or(os.Getenv("DELTABOX_TEST_BASH"), argv[0]), argv[1:]...)
	program.Args[0], program.Dir, program.ExtraFiles = argv[0], b.dir, []*os.File{source}
	program.Env = append(env, "PATH=/usr/bin:/bin", "HOME="+b.dir, "LANG=C.UTF-8")
	master, err := pty.StartWithSize(program, &pty.Winsize{Rows: 24, Cols: 200})
	b.check(err)
	b.pid = program.Process.Pid
	t.Cleanup(func() {
		_ = program.Process.Signal(unix.SIGSTOP)
		b.kill(b.children())
		_ = program.Process.Kill()
		_ = program.Wait()
		b.master.Close()
	})
	b.master = master
	b.reopen()
	return b
}

// reopen swaps the master and the Shell for new ones, as a new daemon would.
func (b *bash) reopen() {
	fd, err := unix.FcntlInt(b.master.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	b.check(err)
	b.check(unix.SetNonblock(fd, true))
	b.master.Close()
	b.master = os.NewFile(uintptr(fd), "master")
	b.Shell = shell.Open(b.master, b)
}

func (b *bash) check(err error) {
	b.Helper()
	if err != nil {
		b.Fatal(err)
	}
}

func (b *bash) pipe() (r, w *os.File) {
	r, w, err := os.Pipe()
	b.check(err)
	b.Cleanup(func() {
		r.Close()
		w.Close()
	})
	return r, w
}

func (b *bash) Signal(signal unix.Signal) error { return unix.Kill(b.pid, signal) }

// Lend has bash fetch the files from this process.
func (b *bash) Lend(files map[int]*os.File) error {
	return ptrace.Trace(func(tracer *ptrace.Tracer) error {
		thread, err := tracer.Attach(b.pid, b.pid)
		if err != nil {
			return err
		}
		if stuck, err := tracer.AwaitStops(time.Now().Add(patience)); stuck != nil || err != nil {
			return fmt.Errorf("bash did not stop: %v", err)
		}
		if err := thread.LoadStub(); err != nil {
			return err
		}
		var open, fetch, place ptrace.Batch
		self := open.Call("pidfd_open", unix.SYS_PIDFD_OPEN, uint64(os.Getpid()), 0)
		if err := thread.Run(&open); err != nil {
			return err
		}
		fetched := map[int]ptrace.Call{}
		for fd, file := range files {
			fetched[fd] = fetch.Call("pidfd_getfd", unix.SYS_PIDFD_GETFD, uint64(open.Result(self)), uint64(file.Fd()), 0)
		}
		fetch.Call("close", unix.SYS_CLOSE, uint64(open.Result(self)))
		if err := thread.Run(&fetch); err != nil {
			return err
		}
		for fd, call := range fetched {
			place.Call("dup3", unix.SYS_DUP3, uint64(fetch.Result(call)), uint64(fd), unix.O_CLOEXEC)
			place.Call("close", unix.SYS_CLOSE, uint64(fetch.Result(call)))
		}
		return thread.Run(&place)
	})
}

func (b *bash) children() []int {
	pids, _ := procfs.Process(b.pid).Children(b.pid)
	return pids
}

func (b *bash) kill(pids []int) {
	for _, pid := range pids {
		_ = syscall.Kill(pid, syscall.SIGKILL)
	}
}

func (b *bash) until(what string, holds func() bool) {
	b.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			b.Fatalf("gave up waiting for %s", what)
		}
	}
}

func (b *bash) exists(name string) bool {
	_, err := os.Stat(filepath.Join(b.dir, name))
	return err == nil
}

func (b *bash) awaitFile(name string) {
	b.Helper()
	b.until(name, func() bool { return b.exists(name) })
}

// result is what a line gave. Its status is noStatus if the pipe ended without one.
type result struct {
	status         int
	stdout, stderr string
}

const noStatus = -1

// line is a submitted line.
type line struct {
	*bash
	stdout, stderr, status *os.File
	done                   chan result
}

func (b *bash) submit(source string) *line { return b.submitEncoded(shell.Encode(source)) }

func (b *bash) submitEncoded(encoded []byte) *line {
	b.Helper()
	l := &line{bash: b, done: make(chan result, 1)}
	var stdout, stderr, status *os.File
	source, sink := b.pipe()
	l.stdout, stdout = b.pipe()
	l.stderr, stderr = b.pipe()
	l.status, status = b.pipe()
	b.check(b.Submit(source, stdout, stderr, status))
	b.check(cmp.Or(source.Close(), stdout.Close(), stderr.Close(), status.Close()))
	go func() {
		_, _ = sink.Write(encoded)
		sink.Close()
	}()
	go func() {
		defer l.status.Close()
		finishStdout, finishStderr := collect(l.stdout), collect(l.stderr)
		code, ok := shell.ReadStatus(l.status)
		if !ok {
			code = noStatus
		}
		l.done <- result{code, finishStdout(), finishStderr()}
	}()
	return l
}

// collect reads a pipe until finish, which does not wait for its end: a job may keep it open.
func collect(pipe *os.File) (finish func() string) {
	read := make(chan []byte)
	go func() {
		text, _ := io.ReadAll(pipe)
		read <- text
	}()
	return func() string {
		defer pipe.Close()
		_ = pipe.SetReadDeadline(time.Now())
		text := <-read
		_ = pipe.SetReadDeadline(time.Time{})
		left := uint32(0)
		if conn, err := pipe.SyscallConn(); err == nil {
			_ = conn.Control(func(fd uintptr) { left, _ = unix.IoctlGetUint32(int(fd), unix.TIOCINQ) })
		}
		rest, _ := io.ReadAll(io.LimitReader(pipe, int64(left)))
		return string(text) + string(rest)
	}
}

func (l *line) wait() result {
	l.Helper()
	select {
	case r := <-l.done:
		return r
	case <-time.After(patience):
		l.Fatal("the line gave no status")
		return result{}
	}
}

// abort does what the daemon does at a timeout.
func (l *line) abort(victims func() []int) result {
	l.Helper()
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); {
		l.check(l.Abort())
		l.kill(victims())
		select {
		case r := <-l.done:
			return r
		case <-time.After(100 * time.Millisecond):
		}
	}
	l.Fatal("the aborted line gave no status")
	return result{}
}

func nobody() []int { return nil }

// prints runs a line that must succeed with exactly this output.
func (b *bash) prints(source, stdout string) {
	b.Helper()
	if got := b.submit(source).wait(); got != (result{stdout: stdout}) {
		b.Fatalf("%.200q gave %+v, want the output %.200q", source, got, stdout)
	}
}

func (b *bash) create(name string) { b.check(os.WriteFile(filepath.Join(b.dir, name), nil, 0o600)) }
