package deltacr

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

// queues moves what is waiting in a terminal. It cannot be looked at in place, so it is taken out and
// put back. Output on its way to a port has left the sandbox, and is not touched.
type queues struct {
	master, side int // the side does not block
	terminal     *Terminal
}

// inputRoom is how much input the line discipline holds. The rest waits behind it.
const inputRoom = 4095

// unprocessed returns settings under which bytes pass through unchanged.
func (q queues) unprocessed() unix.Termios {
	raw := q.terminal.Termios
	// Clearing IXON would restart output that has been stopped.
	raw.Iflag, raw.Oflag, raw.Lflag = raw.Iflag&unix.IXON, 0, 0
	raw.Cc = [len(raw.Cc)]uint8{unix.VMIN: 1}
	return raw
}

// drain leaves the terminal with the settings of unprocessed.
func (q queues) drain() (input, output []byte, err error) {
	// Polling has the kernel process keys that are still on their way, under the settings that they were typed with.
	_, _ = unix.Poll([]unix.PollFd{{Fd: int32(q.side), Events: unix.POLLIN}}, 0)
	// Without ICANON, a line that is half typed can be read too.
	if err := ioctl(q.side, unix.TCSETS2, new(q.unprocessed())); err != nil {
		return nil, nil, err
	}
	if input, err = readWaiting(q.side); err == nil && q.terminal.Port == 0 {
		output, err = readWaiting(q.master)
	}
	return input, output, err
}

func readWaiting(fd int) (data []byte, err error) {
	for {
		state := []unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}
		if _, err := unix.Poll(state, 0); errors.Is(err, unix.EINTR) {
			continue
		} else if err != nil || state[0].Revents&unix.POLLIN == 0 {
			return data, err
		}
		var some [4096]byte
		n, err := unix.Read(fd, some[:])
		if n <= 0 {
			return data, err
		}
		data = append(data, some[:n]...)
	}
}

// fill follows drain, and ends with the terminal's own settings.
func (q queues) fill() error {
	t := q.terminal
	typed, backlog := t.Input[:min(len(t.Input), inputRoom)], t.Input[min(len(t.Input), inputRoom):]
	err := writeAll(q.side, t.Output)
	if len(typed) > 0 {
		err = errors.Join(err, q.retype(typed))
	}
	return errors.Join(err, ioctl(q.side, unix.TCSETS2, &t.Termios), writeAll(q.master, backlog))
}

// retype puts input back with its line ends, and with no echo or editing.
func (q queues) retype(input []byte) error {
	saved, quiet := q.terminal.Termios, q.unprocessed()
	quiet.Lflag = saved.Lflag & (unix.ICANON | unix.IEXTEN)
	for _, end := range []int{unix.VEOF, unix.VEOL, unix.VEOL2} {
		quiet.Cc[end] = saved.Cc[end]
	}
	if err := ioctl(q.side, unix.TCSETS2, &quiet); err != nil {
		return err
	}
	for _, key := range input {
		if key == 0 && saved.Lflag&unix.ICANON != 0 {
			key = saved.Cc[unix.VEOF] // the queue holds an end of file as a zero
		}
		if err := ioctl(q.side, unix.TIOCSTI, &key); err != nil {
			return fmt.Errorf("queue input: %w", err)
		}
	}
	return nil
}

// writeAll never blocks, whatever the description's flags say.
func writeAll(fd int, data []byte) error {
	if len(data) == 0 {
		return nil
	}
	flags, err := unix.FcntlInt(uintptr(fd), unix.F_GETFL, 0)
	if err == nil {
		err = unix.SetNonblock(fd, true)
	}
	for err == nil && len(data) > 0 {
		var n int
		n, err = unix.Write(fd, data)
		// Room appears once the kernel has moved the first part on to the line discipline.
		if data = data[max(n, 0):]; errors.Is(err, unix.EAGAIN) {
			if ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLOUT}}, 100); ready != 0 {
				err = nil
			}
		}
	}
	return errors.Join(err, unix.SetNonblock(fd, flags&unix.O_NONBLOCK != 0))
}
