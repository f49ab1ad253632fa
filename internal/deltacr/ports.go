package deltacr

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/deltabox/deltabox/internal/kernel"
)

// PortKind says what a port is the daemon's end of.
type PortKind uint8

// The kinds of port.
const (
	InputPort PortKind = iota + 1
	OutputPort
	TerminalPort
)

// end returns the index of the daemon's end of a pipe.
func (k PortKind) end() int {
	if k == InputPort {
		return 1
	}
	return 0
}

// Port is the daemon's end of a pipe or terminal. It stays connected over a rollback to a checkpoint
// that has it. If it had ended by then, the rollback revives it as a new Port with the same ID.
type Port struct {
	ID   uint64
	Kind PortKind
	// File is for reading, and for controlling a terminal.
	File *os.File

	engine *Engine
	fd     int
	object uint64 // a pipe's inode, or a terminal's index
	closed bool
}

// addPort makes a port of a copy of fd. The caller holds portsMu.
func (e *Engine) addPort(id uint64, kind PortKind, fd int, object uint64) (*Port, error) {
	if err := unix.SetNonblock(fd, true); err != nil {
		return nil, err
	}
	fd, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	if old := e.ports[id]; old != nil && old.Kind == InputPort {
		old.closeLocked()
	}
	e.ports[id] = &Port{ID: id, Kind: kind, File: os.NewFile(uintptr(fd), "port"), engine: e, fd: fd, object: object}
	return e.ports[id], nil
}

// NewPipe returns a port, and the end to give to a guest of this user and group.
func (e *Engine) NewPipe(kind PortKind, uid, gid uint32) (*Port, *os.File, error) {
	ends, inode, err := e.newPipe(uid, gid)
	if err != nil {
		return nil, nil, fmt.Errorf("make a pipe: %w", err)
	}
	defer unix.Close(ends[kind.end()])
	return e.pair(kind, ends[kind.end()], inode, ends[1-kind.end()])
}

// NewTerminal returns a port, and the side to give to a guest of this user.
func (e *Engine) NewTerminal(size unix.Winsize, uid uint32) (*Port, *os.File, error) {
	master, index, err := e.openMaster()
	if err != nil {
		return nil, nil, err
	}
	defer unix.Close(master)
	const ttyGroup = 5
	if err := errors.Join(e.setOwner(master, uid, ttyGroup, 0o620), unix.IoctlSetPointerInt(master, unix.TIOCSPTLCK, 0),
		unix.IoctlSetWinsize(master, unix.TIOCSWINSZ, &size)); err != nil {
		return nil, nil, fmt.Errorf("make a terminal: %w", err)
	}
	side, err := kernel.OpenPeer(master, unix.O_RDWR)
	if err != nil {
		return nil, nil, fmt.Errorf("make a terminal: %w", err)
	}
	return e.pair(TerminalPort, master, index, side)
}

func (e *Engine) pair(kind PortKind, ours int, object uint64, theirs int) (*Port, *os.File, error) {
	guest := os.NewFile(uintptr(theirs), "guest")
	e.portsMu.Lock()
	defer e.portsMu.Unlock()
	port, err := e.addPort(NewID(), kind, ours, object)
	if err != nil {
		return nil, nil, errors.Join(err, guest.Close())
	}
	return port, guest, nil
}

func (s *Stopped) observePorts() {
	for id, port := range s.ports {
		if port.Kind == TerminalPort {
			s.files.terminals[port.object] = &liveTerminal{port: port}
		} else {
			s.pipeIDs[port.object] = id
		}
	}
}

// WriteContext never lands in the middle of a checkpoint or rollback.
func (p *Port) WriteContext(ctx context.Context, data []byte) (written int, err error) {
	for err == nil && written < len(data) {
		var n int
		if n, err = p.writeSome(data[written:]); errors.Is(err, unix.EAGAIN) {
			err = p.awaitRoom(ctx)
		}
		written += max(n, 0)
	}
	return written, err
}

// awaitRoom may return early. Writers share the file's deadline, so it is only a chance to look at ctx.
func (p *Port) awaitRoom(ctx context.Context) error {
	const lookEvery = 100 * time.Millisecond
	// The next write reports a port that has been closed.
	if raw, err := p.File.SyscallConn(); err == nil && p.File.SetWriteDeadline(time.Now().Add(lookEvery)) == nil {
		_ = raw.Write(func(fd uintptr) bool { return kernel.Ready(int(fd), unix.POLLOUT|unix.POLLERR|unix.POLLHUP) })
	}
	return ctx.Err()
}

// ReadWaiting reads only what is there already.
func (p *Port) ReadWaiting(buffer []byte) (n int) {
	if raw, err := p.File.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { n, _ = unix.Read(int(fd), buffer) }) // a closed port has nothing
	}
	return max(n, 0)
}

// Resize sets the size of a terminal, unless it has ended.
func (p *Port) Resize(size unix.Winsize) error {
	p.engine.portsMu.Lock()
	defer p.engine.portsMu.Unlock()
	if p.closed {
		return nil
	}
	return unix.IoctlSetWinsize(p.fd, unix.TIOCSWINSZ, &size)
}

// Current reports whether the port is open, and no rollback has revived another in its place.
func (p *Port) Current() bool {
	p.engine.portsMu.Lock()
	defer p.engine.portsMu.Unlock()
	return p.engine.ports[p.ID] == p
}

func (p *Port) writeSome(data []byte) (int, error) {
	p.engine.portsMu.Lock()
	defer p.engine.portsMu.Unlock()
	if p.closed {
		return 0, os.ErrClosed
	}
	n, err := unix.Write(p.fd, data)
	if errors.Is(err, unix.EAGAIN) && hungUp(p.fd) {
		err = unix.EPIPE
	}
	return n, err
}

// hungUp reports whether a master's terminal has been opened, and closed by all.
func hungUp(master int) bool { return kernel.Ready(master, unix.POLLHUP) }

// Close may be called more than once.
func (p *Port) Close() {
	p.engine.portsMu.Lock()
	defer p.engine.portsMu.Unlock()
	p.closeLocked()
}

func (p *Port) closeLocked() {
	if p.engine.ports[p.ID] == p {
		delete(p.engine.ports, p.ID)
	}
	p.closed = true
	_ = p.File.Close() // nothing is buffered
}
