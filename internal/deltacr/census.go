package deltacr

import (
	"cmp"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/deltabox/deltabox/internal/procfs"
	"github.com/deltabox/deltabox/internal/ptrace"
)

// Summary is a process as a listing shows it.
type Summary struct {
	Pid, Parent int32
	UID         uint32
	State       string
	Threads     int
	Command     string
}

// walk visits the running processes, parents first. It passes over those that end meanwhile.
func (e *Engine) walk(visit func(host procfs.Process, status procfs.Status, parent int32)) {
	var descend func(procfs.Process, int32)
	descend = func(host procfs.Process, pid int32) {
		tids, _ := host.Threads()
		for _, tid := range tids {
			children, _ := host.Children(tid)
			for _, child := range children {
				if status, err := procfs.Process(child).Status(child); err == nil && status.Parent == int(host) {
					visit(procfs.Process(child), status, pid)
					descend(procfs.Process(child), status.Tid)
				}
			}
		}
	}
	descend(procfs.Process(e.container.InitPid()), initPid)
}

// List returns the live processes by pid, without init.
func (e *Engine) List() (all []Summary) {
	states := map[byte]string{'R': "running", 'T': "stopped", 'Z': "zombie"}
	e.walk(func(host procfs.Process, status procfs.Status, parent int32) {
		// Init reports a child's exit just before it reaps it.
		if parent == initPid && status.Threads <= 1 && (status.State == 'Z' || status.State == 'X') {
			return
		}
		command, _ := host.Command()
		if command == "" {
			stat, _ := host.Stat()
			command = bracketed(stat.Name)
		}
		all = append(all, Summary{status.Tid, parent, status.UID[1] - e.container.IDBase(), cmp.Or(states[status.State], "sleeping"), status.Threads, command})
	})
	return byPid(all)
}

// List returns the saved processes by pid.
func (s *State) List() (all []Summary) {
	for _, p := range s.Processes {
		leader := &p.Threads[0]
		summary := Summary{p.Pid, p.Parent, leader.Credentials.UID[1], "", len(p.Threads), cmp.Or(p.Command, bracketed(p.name()))}
		if p.Zombie {
			summary.State = "zombie"
		} else if p.Job.StopSignal != 0 {
			summary.State = "stopped"
		}
		all = append(all, summary)
	}
	return byPid(all)
}

func bracketed(name string) string { return "[" + name + "]" }

func byPid(all []Summary) []Summary {
	slices.SortFunc(all, func(a, b Summary) int { return cmp.Compare(a.Pid, b.Pid) })
	return all
}

// setTag marks a process and all that it will start. The mark is the soft RLIMIT_LOCKS, which Linux
// has ignored since 2.4: unlike a session it survives daemonising, and unlike a cgroup it costs nothing.
func setTag(b *ptrace.Batch, tag uint64) {
	b.Try(unix.SYS_SETRLIMIT, unix.RLIMIT_LOCKS, ptrace.In(b, Limit{tag, unix.RLIM_INFINITY}))
}

// KillTagged kills every process that has a tag, but for one. A few may slip through by forking meanwhile,
// so it reports whether it found any.
func (e *Engine) KillTagged(tag uint64, spared int32) (found bool, err error) {
	var pids []int32
	e.walk(func(host procfs.Process, status procfs.Status, _ int32) {
		if limit, _ := host.LockLimit(); limit == tag && status.Tid != spared && (status.State != 'Z' || status.Threads > 1) {
			pids = append(pids, status.Tid)
		}
	})
	return len(pids) > 0, e.Signal(unix.SIGKILL, pids...)
}

// SignalForeground signals the foreground job of a session, unless that is its leader.
func (e *Engine) SignalForeground(signal unix.Signal, leader int32) error {
	var foreground int
	var groups []int32
	e.walk(func(host procfs.Process, status procfs.Status, _ int32) {
		if status.Session != leader {
			return
		}
		stat, _ := host.Stat()
		if status.Tid == leader {
			foreground = stat.Foreground
		} else if stat.Group == foreground && status.Group != leader {
			groups = []int32{-status.Group}
		}
	})
	return e.Signal(signal, groups...)
}

// Signal has init signal processes, or groups if the ids are negative, so that it can reach nothing outside.
func (e *Engine) Signal(signal unix.Signal, pids ...int32) error {
	if len(pids) == 0 {
		return nil
	}
	return e.withInit(func(s *Stopped) error {
		var b ptrace.Batch
		for _, pid := range pids {
			b.Try(unix.SYS_KILL, uint64(pid), uint64(signal))
		}
		return s.init.run(&b)
	})
}
