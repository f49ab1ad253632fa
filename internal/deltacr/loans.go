package deltacr

import (
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/deltabox/deltabox/internal/container"
	"github.com/deltabox/deltabox/internal/ptrace"
)

// initDescriptors is how many descriptors a blank starts with.
const initDescriptors = container.LastPidFd + 1

// loans builds a batch that uses descriptors of the daemon's. They arrive over a socket pair, each at
// the lowest free number, so following the process's table is enough to know where.
type loans struct {
	batch ptrace.Batch

	stopped *Stopped
	process *process
	used    map[int]bool
	lowest  int          // no lower number is free
	wanted  map[int]bool // numbers that the socket must stay clear of
	err     error

	ours, theirs int // of the socket pair; ours is 0 until it is needed
	message      uint64
	restoreLimit func()
}

func (s *Stopped) newLoans(p *process, wanted []Descriptor) *loans {
	l := &loans{stopped: s, process: p, used: make(map[int]bool, len(p.fds)), wanted: make(map[int]bool, len(wanted))}
	for _, d := range p.fds {
		l.used[d.number] = true
	}
	for _, d := range wanted {
		l.wanted[d.Number] = true
	}
	return l
}

// canBorrow reports whether a process's hard limit leaves room for loans, while it has so many
// descriptors and is given some. Raising that limit takes a capability that the daemon may lack.
func (p *process) canBorrow(count int, given []Descriptor) bool {
	const inPassing = 3 // the socket pair, and what arrives over it
	limit := p.descriptorLimit()
	return uint64(max(count, len(p.fds))+inPassing) <= limit && (len(given) == 0 || uint64(given[len(given)-1].Number) < limit)
}

func (p *process) descriptorLimit() uint64 { return p.now.Settings.Limits[unix.RLIMIT_NOFILE][1] }

func (l *loans) connect() error {
	var open ptrace.Batch
	var pair [2]int32
	restoreLimit := l.process.liftLimits(&open, unix.RLIMIT_NOFILE)
	open.Call("make a socket pair", unix.SYS_SOCKETPAIR, unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0, ptrace.Out(&open, &pair))
	restoreLimit()
	err := l.process.run(&open)
	if err == nil {
		l.ours, err = l.stopped.take(l.process, int(pair[0]))
	}
	if err != nil {
		return err
	}
	b := &l.batch
	l.restoreLimit = l.process.liftLimits(b, unix.RLIMIT_NOFILE)
	l.close(int(pair[0]))
	if l.theirs = int(pair[1]); l.wanted[l.theirs] {
		for l.theirs = 0; l.used[l.theirs] || l.wanted[l.theirs]; {
			l.theirs++
		}
		b.Call("move a socket", unix.SYS_DUP3, uint64(pair[1]), uint64(l.theirs), unix.O_CLOEXEC)
		l.close(int(pair[1]))
	}
	l.used[l.theirs] = true
	space := uint64(unix.CmsgSpace(4))
	l.message = ptrace.In(b, [7]uint64{4: b.Bytes(make([]byte, space)), 5: space}) // a struct msghdr with no data
	// Everything is sent before anything is received.
	return unix.SetsockoptInt(l.ours, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, 1<<29)
}

// lend returns the number under which the batch's next calls will find a copy of fd.
func (l *loans) lend(fd int) int {
	if l.ours == 0 && l.err == nil {
		l.err = l.connect()
	}
	if l.err == nil {
		if _, err := unix.SendmsgN(l.ours, nil, unix.UnixRights(fd), nil, unix.MSG_DONTWAIT); err != nil {
			l.err = fmt.Errorf("pass a descriptor: %w", err)
		}
	}
	l.batch.Call("receive a descriptor", unix.SYS_RECVMSG, uint64(l.theirs), l.message, unix.MSG_DONTWAIT)
	for l.used[l.lowest] {
		l.lowest++
	}
	l.used[l.lowest] = true
	return l.lowest
}

// install puts a copy of fd at a number that was named to newLoans.
func (l *loans) install(fd, number int, closeOnExec bool) {
	if landed := l.lend(fd); landed != number {
		l.batch.Call(fmt.Sprintf("set fd %d", number), unix.SYS_DUP3, uint64(landed), uint64(number), 0)
		l.close(landed)
		l.used[number] = true
	}
	l.setCloseOnExec(number, closeOnExec)
}

func (l *loans) changeDir(dir int) {
	fd := l.lend(dir)
	l.batch.Call("change directory", unix.SYS_FCHDIR, uint64(fd))
	l.close(fd)
}

func (l *loans) setCloseOnExec(number int, on bool) {
	var flags uint64
	if on {
		flags = unix.FD_CLOEXEC
	}
	l.batch.Call("set a descriptor's flags", unix.SYS_FCNTL, uint64(number), unix.F_SETFD, flags)
}

func (l *loans) close(number int) {
	l.batch.Try(unix.SYS_CLOSE, uint64(number)) // it closes even when it reports a failed write
	delete(l.used, number)
	l.lowest = min(l.lowest, number)
}

// finish adds the calls that end the loans.
func (l *loans) finish() error {
	if l.ours != 0 && l.err == nil {
		l.close(l.theirs)
		l.restoreLimit()
		l.ours = 0
	}
	return l.err
}

func (l *loans) run() error {
	if err := l.finish(); err != nil {
		return err
	}
	return l.process.run(&l.batch)
}
