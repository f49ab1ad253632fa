package deltacr

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/deltabox/deltabox/internal/kernel"
)

// Flow says whether a terminal's output is stopped, and so what starts it again.
type Flow uint8

const (
	flowing       Flow = iota
	stoppedByKey       // ^S
	stoppedByCall      // tcflow(3)
)

const startKey, stopKey = 'Q' & 0x1f, 'S' & 0x1f

// startOutput returns how the terminal was stopped. The kernel does not tell, so it tries each way to start it.
func (q queues) startOutput() (Flow, error) {
	// Unread output may be all that is in the way. A port's reader takes it at any moment, hence the order.
	if kernel.Ready(q.side, unix.POLLOUT) || kernel.Ready(q.master, unix.POLLIN) || kernel.Ready(q.side, unix.POLLOUT) {
		return flowing, nil
	}
	if err := q.press(startKey); err != nil || kernel.Ready(q.side, unix.POLLOUT) {
		return stoppedByKey, err
	}
	return stoppedByCall, unix.IoctlSetInt(q.side, unix.TCXONC, unix.TCOON)
}

// forceOutput starts a terminal however it was stopped.
func forceOutput(side int) error {
	if kernel.Ready(side, unix.POLLOUT) {
		return nil
	}
	return errors.Join(unix.IoctlSetInt(side, unix.TCXONC, unix.TCOOFF), unix.IoctlSetInt(side, unix.TCXONC, unix.TCOON))
}

func (q queues) stopOutput() error {
	switch q.terminal.Flow {
	case stoppedByKey:
		return q.press(stopKey)
	case stoppedByCall:
		return unix.IoctlSetInt(q.side, unix.TCXONC, unix.TCOOFF)
	}
	return nil
}

// press types a flow control key into a terminal that has the settings of unprocessed.
func (q queues) press(key byte) error {
	obeying := q.unprocessed()
	obeying.Iflag, obeying.Cc[unix.VSTART], obeying.Cc[unix.VSTOP] = unix.IXON, startKey, stopKey
	return errors.Join(ioctl(q.side, unix.TCSETS2, &obeying), ioctl(q.side, unix.TIOCSTI, &key), ioctl(q.side, unix.TCSETS2, new(q.unprocessed())))
}
