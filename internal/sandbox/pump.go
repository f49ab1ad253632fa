package sandbox

import (
	"bytes"
	"errors"
	"io"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/deltabox/deltabox/internal/deltacr"
)

// pump reads one of a command's outputs. It goes on after the command has ended, and discards what it
// gets then, since a job left in the background would otherwise block or die of SIGPIPE.
type pump struct {
	port    *deltacr.Port
	drained chan struct{}
}

const (
	chunkSize      = 64 << 10
	reopenInterval = 50 * time.Millisecond
)

var chunks = sync.Pool{New: func() any { return new([chunkSize]byte) }}

// pump starts to read a port, if there is one. The caller holds commands.mu, or has not shared c yet.
func (c *Command) pump(port *deltacr.Port, stream Stream) {
	if port == nil {
		return
	}
	p := &pump{port, make(chan struct{})}
	c.pumps = append(c.pumps, p)
	go func() {
		send := func(data []byte) {
			select {
			case c.output <- chunk{stream, bytes.Clone(data)}:
			case <-c.unheard:
			}
		}
		more := p.relay(send)
		// A program that has closed its terminal may open it again, and would die of SIGHUP if we closed it too.
		for running := port.Kind == deltacr.TerminalPort; running && !more && port.Current(); more = p.relay(send) {
			select {
			case <-c.ended:
				running = false
			case <-time.After(reopenInterval):
			}
		}
		if close(p.drained); more {
			discard(port)
		} else {
			port.Close()
		}
	}()
}

// relay returns at the end of the output, or after drain once it has passed on what was waiting.
func (p *pump) relay(send func([]byte)) (more bool) {
	buffer := chunks.Get().(*[chunkSize]byte)
	defer chunks.Put(buffer)
	for {
		n, err := p.port.File.Read(buffer[:])
		if errors.Is(err, os.ErrDeadlineExceeded) {
			break
		} else if err != nil {
			return false
		}
		send(buffer[:n])
	}
	_ = p.port.File.SetReadDeadline(time.Time{}) // a closed port has nothing waiting
	// A job in the background may write without end. No pipe holds more than this.
	for left := 1 << 20; left > 0; {
		n := p.port.ReadWaiting(buffer[:])
		if left -= n; n == 0 {
			break
		}
		send(buffer[:n])
	}
	return true
}

// drain is called once the command has ended. The channel closes when all its output has been received.
func (c *Command) drain() <-chan struct{} {
	drained := make(chan struct{})
	for _, p := range c.pumps {
		_ = p.port.File.SetReadDeadline(time.Unix(1, 0)) // the pump of a closed port has ended
	}
	go func() {
		defer close(drained)
		for _, p := range c.pumps {
			<-p.drained
		}
	}()
	return drained
}

// discard reads a port to its end, and closes it. A terminal ends with its session.
func discard(port *deltacr.Port) {
	for port.Kind != deltacr.InputPort {
		_, err := io.Copy(io.Discard, struct{ io.Reader }{port.File})
		if !errors.Is(err, unix.EIO) || !hasSession(port.File) {
			break
		}
		time.Sleep(reopenInterval)
	}
	port.Close()
}

func hasSession(master *os.File) (has bool) {
	if raw, err := master.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { // a closed terminal has none
			_, err := unix.IoctlGetUint32(int(fd), unix.TIOCGSID)
			has = err == nil
		})
	}
	return has
}
