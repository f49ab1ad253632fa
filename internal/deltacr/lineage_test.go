package deltacr

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"golang.org/x/sys/unix"
)

type task struct {
	parent, session int32
	subreaper       bool
}

// tasks is a model of the kernel's process tree, without init.
type tasks map[int32]*task

func (m tasks) fork(parent, pid int32) {
	if m[pid] = (&task{parent: parent, session: initPid}); parent != initPid {
		m[pid].session = m[parent].session
	}
}

func (m tasks) exit(pid int32) {
	heir := m[pid].parent
	for heir != initPid && !m[heir].subreaper {
		heir = m[heir].parent
	}
	delete(m, pid)
	for _, t := range m {
		if t.parent == pid {
			t.parent = heir
		}
	}
}

func (m tasks) processes(parent int32) (all []*Process) {
	for _, pid := range slices.Sorted(maps.Keys(m)) {
		if t := m[pid]; t.parent == parent {
			kin := Kin{Pid: pid, Parent: parent, Session: t.session, ExitSignal: int32(unix.SIGCHLD)}
			all = append(append(all, &Process{Kin: kin, Threads: make([]Thread, 1)}), m.processes(pid)...)
		}
	}
	return all
}

func (m tasks) String() (text string) {
	for _, p := range m.processes(initPid) {
		text += fmt.Sprintf("[%d of %d in %d]", p.Pid, p.Parent, p.Session)
	}
	return text
}

func randomTasks(random *rand.Rand, steps int) tasks {
	m := tasks{}
	for next := int32(2); int(next) < steps; next++ {
		pids := slices.Sorted(maps.Keys(m))
		if len(pids) == 0 || random.IntN(20) == 0 {
			m.fork(initPid, next)
			m[next].session = next
			continue
		}
		switch pid := pids[max(random.IntN(len(pids)), random.IntN(len(pids)))]; random.IntN(9) {
		case 0, 1:
			m[pid].session = pid
		case 2, 3:
			m.exit(pid)
		case 4:
			m[pid].subreaper = true
		default:
			m.fork(pid, next)
		}
	}
	return m
}

// replay does to the model what a nursery does to the kernel.
func replay(history []event, wanted tasks) tasks {
	const between = -1
	m := tasks{}
	var standIns []int32
	for _, e := range history {
		switch e.kind {
		case birth:
			if m.fork(e.parent, e.pid); wanted[e.pid] == nil {
				standIns = append(standIns, e.pid)
			}
		case newSession:
			m[e.pid].session = e.pid
		case adoption:
			m.fork(e.leader, between)
			m.fork(between, e.pid)
			heir := new(task)
			if e.parent != initPid {
				heir = m[e.parent]
			}
			heir.subreaper = true
			m.exit(between)
			heir.subreaper = false
		}
	}
	for _, pid := range slices.Backward(standIns) {
		m.exit(pid)
	}
	return m
}

func TestEveryHistoryCanBeReplayed(t *testing.T) {
	for seed := range uint64(20000) {
		wanted := randomTasks(rand.New(rand.NewPCG(seed, 0)), 8+int(seed/400))
		history, err := planHistory(wanted.processes(initPid))
		if err != nil {
			t.Fatalf("seed %d: %v: %v", seed, wanted, err)
		}
		if got := replay(history, wanted); got.String() != wanted.String() {
			t.Fatalf("seed %d: %v makes\n%v, want\n%v", seed, history, got, wanted)
		}
	}
}

func TestFamiliesCanBePlannedAlone(t *testing.T) {
	for seed := range uint64(2000) {
		wanted := randomTasks(rand.New(rand.NewPCG(seed, 1)), 40)
		all := wanted.processes(initPid)
		family, got := families(all), tasks{}
		for _, p := range all {
			if got[p.Pid] != nil {
				continue
			}
			history, err := planHistory(slices.DeleteFunc(slices.Clone(all), func(other *Process) bool { return family(other.Pid) != family(p.Pid) }))
			if err != nil {
				t.Fatalf("seed %d: %v: %v", seed, wanted, err)
			}
			maps.Copy(got, replay(history, wanted))
		}
		if got.String() != wanted.String() {
			t.Fatalf("seed %d: the families make\n%v, want\n%v", seed, got, wanted)
		}
	}
}
