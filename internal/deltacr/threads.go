package deltacr

import (
	"errors"
	"fmt"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/deltabox/deltabox/internal/kernel"
	"github.com/deltabox/deltabox/internal/ptrace"
)

// ThreadSettings is what a thread has told the kernel about itself.
type ThreadSettings struct {
	Name                 [16]byte
	AltStack             [3]uint64
	ClearTid, RobustList uint64
	ParentDeathSignal    int32
	Personality          uint64
	TimerSlack           uint64
	IOPriority           uint64
	Scheduling           unix.SchedAttr
	Affinity             [16]uint64
}

const (
	ioprioWhoProcess = 1
	robustListSize   = 24
	rseqUnregister   = 1
)

// result has a call's result stored once its batch has run.
func result(b *ptrace.Batch, into *uint64, call ptrace.Call) {
	b.Then(func() { *into = uint64(b.Result(call)) })
}

func inspectThread(b *ptrace.Batch, t *ptrace.Thread, now *Thread) (err error) {
	s := &now.Settings
	b.Call("get the name", unix.SYS_PRCTL, unix.PR_GET_NAME, ptrace.Out(b, &s.Name))
	b.Call("get the signal stack", unix.SYS_SIGALTSTACK, 0, ptrace.Out(b, &s.AltStack))
	b.Call("get the tid address", unix.SYS_PRCTL, unix.PR_GET_TID_ADDRESS, ptrace.Out(b, &s.ClearTid))
	b.Call("get the parent-death signal", unix.SYS_PRCTL, unix.PR_GET_PDEATHSIG, ptrace.Out(b, &s.ParentDeathSignal))
	b.Call("get the scheduling", unix.SYS_SCHED_GETATTR, 0, ptrace.Out(b, &s.Scheduling), unix.SizeofSchedAttr, 0)
	b.Call("get the affinity", unix.SYS_SCHED_GETAFFINITY, 0, uint64(unsafe.Sizeof(s.Affinity)), ptrace.Out(b, &s.Affinity))
	result(b, &s.Personality, b.Call("get the personality", unix.SYS_PERSONALITY, 1<<32-1))
	result(b, &s.TimerSlack, b.Call("get the timer slack", unix.SYS_PRCTL, unix.PR_GET_TIMERSLACK))
	result(b, &s.IOPriority, b.Call("get the I/O priority", unix.SYS_IOPRIO_GET, ioprioWhoProcess, 0))
	result(b, &now.Credentials.SecureBits, b.Call("get the secure bits", unix.SYS_PRCTL, unix.PR_GET_SECUREBITS))
	if s.RobustList, err = kernel.RobustList(t.Tid); err != nil {
		return err
	}
	now.Rseq, err = t.Rseq()
	return err
}

func (p *process) saveRegisters() (err error) {
	for i, t := range p.threads {
		now := &p.now.Threads[i]
		now.Regs, now.Mask = t.Regs, t.Mask
		if now.Extended, err = t.ExtendedRegs(); err != nil {
			return err
		}
	}
	return nil
}

// endThreads ends the threads that the target lacks, and those that only have the id of one of its own.
func (p *process) endThreads(target *Process) error {
	for i := len(p.threads) - 1; i > 0; i-- {
		if wanted := target.thread(p.now.Threads[i].Tid); wanted != nil && wanted.Rseq == p.now.Threads[i].Rseq {
			continue
		}
		var b ptrace.Batch
		b.Call("end a thread", unix.SYS_EXIT, 0)
		if err := p.threads[i].Run(&b); !errors.Is(err, ptrace.ErrGone) {
			return fmt.Errorf("end thread %d: %w", p.now.Threads[i].Tid, err)
		}
		p.threads, p.now.Threads = slices.Delete(p.threads, i, i+1), slices.Delete(p.now.Threads, i, i+1)
	}
	return nil
}

// startThreads clones the threads that the process lacks.
func (s *Stopped) startThreads(p *process, target *Process) error {
	const flags = unix.CLONE_VM | unix.CLONE_FS | unix.CLONE_FILES | unix.CLONE_SIGHAND | unix.CLONE_THREAD | unix.CLONE_SYSVSEM
	for _, wanted := range target.Threads {
		if p.now.thread(wanted.Tid) != nil {
			continue
		}
		if err := s.setLastPid(wanted.Tid - 1); err != nil {
			return err
		}
		t, tid, err := clone(p.leader(), new(ptrace.Batch), flags)
		if err != nil {
			return err
		}
		if s.lastPid = tid; tid != wanted.Tid {
			return fmt.Errorf("thread id %d is taken", wanted.Tid)
		}
		now := Thread{Tid: tid, Credentials: p.now.Threads[0].Credentials}
		var b ptrace.Batch
		if err := inOrder(func() error { return inspectThread(&b, t, &now) }, func() error { return t.Run(&b) }); err != nil {
			return err
		}
		p.threads, p.now.Threads = append(p.threads, t), append(p.now.Threads, now)
	}
	return nil
}

func (s *Stopped) setLastPid(last int32) error {
	if s.lastPid == last {
		return nil
	}
	var b ptrace.Batch
	setLastPid(&b, last)
	s.lastPid = last
	return s.init.run(&b)
}

// dropRseq adds the call that stops the kernel from writing to memory that may be about to go.
func dropRseq(b *ptrace.Batch, now *Thread) {
	if r := now.Rseq; r.Addr != 0 {
		b.Call("unregister rseq", unix.SYS_RSEQ, r.Addr, uint64(r.Size), rseqUnregister, uint64(r.Signature))
		now.Rseq = ptrace.Rseq{}
	}
}

func restoreRseq(b *ptrace.Batch, now *Thread, wanted ptrace.Rseq) {
	if now.Rseq == wanted {
		return
	}
	dropRseq(b, now)
	if now.Rseq = wanted; wanted.Addr != 0 {
		b.Call("register rseq", unix.SYS_RSEQ, wanted.Addr, uint64(wanted.Size), 0, uint64(wanted.Signature))
	}
}

// restoreThreadSettings comes after a change of credentials, which clears the parent-death signal.
func restoreThreadSettings(b *ptrace.Batch, t *ptrace.Thread, now, wanted *ThreadSettings) error {
	if *now == *wanted {
		return nil
	}
	b.Call("set the name", unix.SYS_PRCTL, unix.PR_SET_NAME, ptrace.In(b, wanted.Name))
	b.Call("set the signal stack", unix.SYS_SIGALTSTACK, ptrace.In(b, wanted.AltStack), 0)
	b.Call("set the tid address", unix.SYS_SET_TID_ADDRESS, wanted.ClearTid)
	b.Call("set the robust list", unix.SYS_SET_ROBUST_LIST, wanted.RobustList, robustListSize)
	b.Call("set the parent-death signal", unix.SYS_PRCTL, unix.PR_SET_PDEATHSIG, uint64(wanted.ParentDeathSignal))
	b.Call("set the personality", unix.SYS_PERSONALITY, wanted.Personality)
	b.Call("set the timer slack", unix.SYS_PRCTL, unix.PR_SET_TIMERSLACK, wanted.TimerSlack)
	if now.IOPriority != wanted.IOPriority {
		b.Call("set the I/O priority", unix.SYS_IOPRIO_SET, ioprioWhoProcess, 0, wanted.IOPriority)
	}
	if now.Affinity != wanted.Affinity {
		b.Call("set the affinity", unix.SYS_SCHED_SETAFFINITY, 0, uint64(unsafe.Sizeof(wanted.Affinity)), ptrace.In(b, wanted.Affinity))
	}
	if scheduling := wanted.Scheduling; now.Scheduling != scheduling {
		// A guest may not take back the priority that it gave up.
		if err := unix.SchedSetAttr(t.Tid, &scheduling, 0); err != nil {
			return fmt.Errorf("set the scheduling: %w", err)
		}
	}
	return nil
}

func (s *Stopped) restoreRegisters(t *ptrace.Thread, wanted *Thread) error {
	t.Regs, t.Mask = wanted.Regs, wanted.Mask
	if err := s.reissueCall(t); err != nil {
		return err
	}
	return t.SetExtendedRegs(wanted.Extended)
}
