package ptrace_test

import (
	"errors"
	"os"
	"os/exec"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/deltabox/deltabox/internal/ptrace"
)

func runIn(pid int, confined bool, b *ptrace.Batch) error {
	return ptrace.Trace(func(tr *ptrace.Tracer) error {
		thread, err := tr.Attach(pid, pid)
		if err != nil {
			return err
		}
		if stuck, err := tr.AwaitStops(time.Now().Add(time.Minute)); err != nil || stuck != nil {
			return errors.Join(err, errors.New("it did not stop"))
		}
		if confined {
			thread.Confine()
		}
		if err := thread.LoadStub(); err != nil {
			return err
		}
		return thread.Run(b)
	})
}

func TestAConfinedThreadKeepsItsFilter(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("suspending seccomp needs root")
	}
	child := exec.CommandContext(t.Context(), "sleep", "1000")
	if err := child.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = child.Wait() })

	var install ptrace.Batch
	filter := [...]unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS},
		{Code: unix.BPF_JMP | unix.BPF_JEQ, K: unix.SYS_SCHED_YIELD, Jf: 1},
		{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EDOM)},
		{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ALLOW},
	}
	program := ptrace.In(&install, [2]uint64{uint64(len(filter)), ptrace.In(&install, filter)})
	install.Call("install a filter", unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, program)
	if err := runIn(child.Process.Pid, true, &install); err != nil {
		t.Fatal(err)
	}
	for confined, want := range map[bool]error{true: unix.EDOM, false: nil} {
		var b ptrace.Batch
		b.Call("yield", unix.SYS_SCHED_YIELD)
		if err := runIn(child.Process.Pid, confined, &b); !errors.Is(err, want) {
			t.Errorf("confined %v: got %v, want %v", confined, err, want)
		}
	}
}
