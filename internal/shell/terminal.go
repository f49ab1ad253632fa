package shell

import (
	"os"

	"golang.org/x/sys/unix"

	"github.com/deltabox/deltabox/internal/kernel"
)

const (
	// wakeKey makes readline run the waiting line, if there is one, and redraw its prompt.
	wakeKey      = "\x1b[7770~"
	interruptKey = "\x03"
	endOfFileKey = "\x04"
)

// terminal is the master side of the shell's terminal.
type terminal struct{ master *os.File }

// control calls f unless the master is closed. File.Fd would make the master blocking.
func (t terminal) control(f func(master int)) {
	if conn, err := t.master.SyscallConn(); err == nil {
		_ = conn.Control(func(fd uintptr) { f(int(fd)) })
	}
}

// press types keys without waiting. They are lost if the terminal is full or closed.
func (t terminal) press(keys string) {
	t.control(func(master int) { _, _ = unix.Write(master, []byte(keys)) })
}

// hasShell reports whether the session's leader is alive.
func (t terminal) hasShell() (alive bool) {
	t.control(func(master int) {
		_, err := unix.IoctlGetUint32(master, unix.TIOCGSID)
		alive = err == nil
	})
	return alive
}

// wake presses wakeKey if it would go to bash's line editor, and reports whether it did.
func (t terminal) wake() bool { return t.pressAtPrompt(wakeKey) }

func (t terminal) pressAtPrompt(keys string) (ready bool) {
	t.control(func(master int) {
		// The modes are checked again because bash may have just read an Enter.
		ready = editingLine(master) && !hasTypeAhead(master) && leaderInForeground(master) && editingLine(master)
	})
	if ready {
		t.press(keys)
	}
	return ready
}

// editingLine recognises readline's modes. `read -n` keeps ICRNL, and full-screen programs drop ISIG.
func editingLine(master int) bool {
	modes, err := unix.IoctlGetTermios(master, unix.TCGETS)
	return err == nil && modes.Lflag&(unix.ICANON|unix.ECHO|unix.ISIG) == unix.ISIG && modes.Iflag&unix.ICRNL == 0
}

func leaderInForeground(master int) bool {
	leader, err := unix.IoctlGetUint32(master, unix.TIOCGSID)
	if err != nil {
		return false
	}
	foreground, err := unix.IoctlGetUint32(master, unix.TIOCGPGRP)
	return err == nil && foreground == leader
}

// hasTypeAhead reports whether keys are unread. They might start a program, which would then get ours.
func hasTypeAhead(master int) bool {
	device, err := kernel.OpenPeer(master, unix.O_RDONLY|unix.O_NONBLOCK)
	if err != nil {
		return false
	}
	defer unix.Close(device)
	return kernel.Ready(device, unix.POLLIN)
}
