package deltafs

import (
	"fmt"
	"slices"

	"golang.org/x/sys/unix"
)

// stamp is the state of one entry that a switch itself put into the upper directory. Any change to
// a file, or to a directory's list of names, moves its ctime.
type stamp struct {
	path  string // relative to the upper directory
	ino   uint64
	ctime unix.Timespec
	racy  bool // a later change might leave the same ctime
}

// Changed reports whether anything has been written since the last switch. It may say yes when
// nothing differs, but never the reverse.
func (v *Volume) Changed() (bool, error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.changed()
}

func (v *Volume) changed() (bool, error) {
	if err := v.checkIdle(); err != nil {
		return false, err
	}
	v.unsettled = false
	if v.torn {
		return true, nil
	}
	m := v.live
	if len(m.stamps) == 0 {
		_, err := statEntry(m.upper, guestRoot)
		return !isAbsent(err), nil
	}
	// Parents come first, so no path is followed through a directory that has been replaced.
	return slices.ContainsFunc(m.stamps, func(s stamp) bool {
		e, err := statEntry(m.upper, s.path)
		return err != nil || s.racy || e.stat.Ino != s.ino || e.stat.Ctim != s.ctime
	}), nil
}

// At reports whether the live files are known to equal these layers.
func (v *Volume) At(layers Layers) (bool, error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	changed, err := v.changed()
	return err == nil && !changed && slices.Equal(layers, v.layers), err
}

// Settle declares that all that has reached the upper directory since Commit is unchanged copies,
// made by reopening the guests' files. It counts once for each switch, and only before the guests run.
func (v *Volume) Settle() error {
	v.mu.Lock()
	defer v.mu.Unlock()
	if err := v.checkIdle(); err != nil || !v.unsettled {
		return err
	}
	v.unsettled = false
	if err := v.live.recordStamps(); err != nil {
		return fmt.Errorf("settle files: %w", err)
	}
	return nil
}

func (m *Mount) recordStamps() error {
	var now unix.Timespec
	if err := unix.ClockGettime(unix.CLOCK_REALTIME_COARSE, &now); err != nil {
		return err
	}
	clock := m.volume.store.clock
	var stamps []stamp
	err := walkEntry(m.upper, guestRoot, (&trail{}).child(guestRoot), func(e entry, at *trail) error {
		racy := clock == unreliableClock || clock == coarseClock && e.stat.Ctim.Sec >= now.Sec &&
			(e.stat.Ctim.Nano() >= now.Nano() || e.stat.Ctim.Nsec == 0)
		stamps = append(stamps, stamp{at.String(), e.stat.Ino, e.stat.Ctim, racy})
		return nil
	})
	if err == nil {
		m.stamps = stamps
	}
	return err
}

// ctimeClock says how far a file system's ctimes can be trusted to show a change.
type ctimeClock int

const (
	coarseClock     ctimeClock = iota // changes within one tick share a ctime
	multigrainClock                   // a change after a stat always has a new ctime (Linux 6.13)
	unreliableClock                   // tmpfs, where a write through a mapping may leave no trace
)

// probeClock changes a file faster than any tick, and sees whether each change shows.
func probeClock(dir string) (ctimeClock, error) {
	if fileSystemType(dir) == unix.TMPFS_MAGIC {
		return unreliableClock, nil
	}
	fd, err := unix.Open(dir, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return coarseClock, err
	}
	defer closeFD(fd)
	var before, after unix.Stat_t
	for range 32 {
		if err := unix.Fchmod(fd, 0o700); err != nil {
			return coarseClock, err
		}
		if err := unix.Fstat(fd, &after); err != nil || after.Ctim == before.Ctim {
			return coarseClock, err
		}
		before = after
	}
	return multigrainClock, nil
}
