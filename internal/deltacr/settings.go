package deltacr

import (
	"slices"

	"golang.org/x/sys/unix"

	"github.com/deltabox/deltabox/internal/ptrace"
)

// Settings is what a process has told the kernel about itself.
type Settings struct {
	Limits      [unix.RLIMIT_RTTIME + 1]Limit
	Umask       uint32
	Subreaper   int32
	Dumpable    uint64
	NoHugePages uint64
	Membarriers uint64 // the commands that it has registered for
	OOMScore    string
}

// Limit is a soft and a hard resource limit.
type Limit [2]uint64

const membarrierGetRegistrations = 1 << 9

func (p *process) inspectSettings(b *ptrace.Batch) {
	s := &p.now.Settings
	limits := ptrace.Out(b, &s.Limits)
	for resource := range uint64(len(s.Limits)) {
		b.Call("get a limit", unix.SYS_GETRLIMIT, resource, limits+16*resource)
	}
	b.Call("get the subreaper flag", unix.SYS_PRCTL, unix.PR_GET_CHILD_SUBREAPER, ptrace.Out(b, &s.Subreaper))
	result(b, &s.Dumpable, b.Call("get the dumpable flag", unix.SYS_PRCTL, unix.PR_GET_DUMPABLE))
	result(b, &s.NoHugePages, b.Call("get the huge page flag", unix.SYS_PRCTL, unix.PR_GET_THP_DISABLE))
	result(b, &p.now.Layout.Brk, b.Call("get the break", unix.SYS_BRK, 0))
	registered := b.Try(unix.SYS_MEMBARRIER, membarrierGetRegistrations)
	b.Then(func() { s.Membarriers = uint64(max(b.Result(registered), 0)) })
}

// canReach reports whether a process with these settings can be given the wanted ones.
func (s *Settings) canReach(wanted *Settings) bool {
	for resource, limit := range s.Limits {
		if limit[1] < wanted.Limits[resource][1] {
			return false
		}
	}
	return s.Membarriers&^wanted.Membarriers == 0
}

// restoreSettings comes after every change of credentials, which clears the dumpable flag.
func (p *process) restoreSettings(b *ptrace.Batch, wanted *Settings) error {
	now := &p.now.Settings
	if *now == *wanted {
		return nil
	}
	for resource, limit := range wanted.Limits {
		if now.Limits[resource] != limit {
			setLimit(b, resource, limit)
		}
	}
	b.Call("set the umask", unix.SYS_UMASK, uint64(wanted.Umask))
	setSubreaper(b, wanted.Subreaper)
	// The third value, which only the kernel can set, also keeps other users out.
	b.Call("set the dumpable flag", unix.SYS_PRCTL, unix.PR_SET_DUMPABLE, wanted.Dumpable&1)
	b.Call("set the huge page flag", unix.SYS_PRCTL, unix.PR_SET_THP_DISABLE, wanted.NoHugePages&1, wanted.NoHugePages&^1)
	for missing := wanted.Membarriers &^ now.Membarriers; missing != 0; missing &= missing - 1 {
		b.Call("register for membarrier", unix.SYS_MEMBARRIER, missing&-missing)
	}
	if now.OOMScore != wanted.OOMScore {
		return p.host.Write("oom_score_adj", wanted.OOMScore)
	}
	return nil
}

func setLimit(b *ptrace.Batch, resource int, limit Limit) {
	b.Call("set a limit", unix.SYS_SETRLIMIT, uint64(resource), ptrace.In(b, limit))
}

func setSubreaper(b *ptrace.Batch, on int32) {
	b.Call("set the subreaper flag", unix.SYS_PRCTL, unix.PR_SET_CHILD_SUBREAPER, uint64(on))
}

// liftLimits lets a batch work in a process that has all that it may of some resources. The function
// that it returns puts the limits back. It does nothing if they have not been read.
func (p *process) liftLimits(b *ptrace.Batch, resources ...int) (restore func()) {
	limits := p.now.Settings.Limits
	resources = slices.DeleteFunc(resources, func(resource int) bool { return limits[resource][0] == limits[resource][1] })
	for _, resource := range resources {
		setLimit(b, resource, Limit{limits[resource][1], limits[resource][1]})
	}
	return func() {
		for _, resource := range resources {
			setLimit(b, resource, limits[resource])
		}
	}
}
