package deltacr

import (
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/deltabox/deltabox/internal/ptrace"
)

// The objects of the IPC namespace belong to no process. No checkpoint has any, so a rollback removes all.

// ipcKind is one of the three kinds of System V object.
type ipcKind struct {
	name       string
	call       uint32
	info, stat uint64
	usedField  int // of the structure that the info command fills, as 32-bit words
}

var ipcKinds = [...]ipcKind{
	{"a System V shared memory segment", unix.SYS_SHMCTL, 14, 15, 0},
	{"a System V semaphore set", unix.SYS_SEMCTL, 19, 20, 7},
	{"a System V message queue", unix.SYS_MSGCTL, 12, 13, 0},
}

func (k ipcKind) try(b *ptrace.Batch, id, command, buffer uint64) ptrace.Call {
	if k.call == unix.SYS_SEMCTL {
		return b.Try(k.call, id, 0, command, buffer)
	}
	return b.Try(k.call, id, command, buffer)
}

// ipcCounts is how many indexes of each kind to look through, which is 0 if none is in use.
type ipcCounts [len(ipcKinds)]uint64

func (c *ipcCounts) inspect(b *ptrace.Batch) {
	for i, kind := range ipcKinds {
		info := new([16]int32)
		highest := kind.try(b, 0, kind.info, ptrace.Out(b, info))
		b.Then(func() {
			if info[kind.usedField] > 0 {
				c[i] = uint64(b.Result(highest)) + 1
			}
		})
	}
}

func (s *Stopped) checkNoIPC() error {
	for i, kind := range ipcKinds {
		if s.ipc[i] > 0 {
			return refuse("the sandbox has %s", kind.name)
		}
	}
	queues, err := s.container.MessageQueues()
	if len(queues) > 0 {
		return refuse("the sandbox has the POSIX message queue %q", "/"+queues[0])
	}
	return err
}

func (s *Stopped) removeIPC() error {
	var list, remove ptrace.Batch
	for i, kind := range ipcKinds {
		if s.ipc[i] == 0 {
			continue
		}
		scratch := ptrace.In(&list, [256]byte{})
		for index := range s.ipc[i] {
			id := kind.try(&list, index, kind.stat, scratch)
			list.Then(func() {
				if list.Result(id) >= 0 {
					// A segment that was marked for removal may have gone by then.
					kind.try(&remove, uint64(list.Result(id)), unix.IPC_RMID, 0)
				}
			})
		}
	}
	if err := inOrder(func() error { return s.init.run(&list) }, func() error { return s.init.run(&remove) }); err != nil {
		return err
	}
	queues, err := s.container.MessageQueues()
	for _, name := range queues {
		if err := s.container.RemoveMessageQueue(name); err != nil {
			return fmt.Errorf("remove message queue %q: %w", name, err)
		}
	}
	return err
}
