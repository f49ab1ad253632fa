package deltafs

import (
	"errors"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	reserveSize = 8 << 20
	reserveFile = ".reserve"
	// A rollback's space comes back in the background, and nothing announces it.
	reserveRetryDelay = 20 * time.Millisecond
)

// reserve is space that is set aside so that a full store can still mount a rollback.
type reserve struct {
	dir string

	mu     sync.Mutex
	retry  *time.Timer
	closed bool
}

func (r *reserve) path() string { return filepath.Join(r.dir, reserveFile) }

// renew sets the space aside as soon as there is plenty, before a guest can fill the store again.
func (r *reserve) renew() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.closed && !r.allocate() {
		r.renewLater()
	}
}

func (r *reserve) renewLater() {
	if r.retry == nil {
		r.retry = time.AfterFunc(reserveRetryDelay, r.renew)
	} else {
		r.retry.Reset(reserveRetryDelay)
	}
}

// allocate returns false if it is worth trying again.
func (r *reserve) allocate() bool {
	if free, err := freeSpace(r.dir); err != nil || free < 2*reserveSize {
		return err != nil
	}
	fd, err := unix.Open(r.path(), unix.O_WRONLY|unix.O_CREAT|unix.O_CLOEXEC, 0o600)
	if err == nil {
		defer closeFD(fd)
		err = unix.Fallocate(fd, 0, 0, reserveSize)
	}
	return !errors.Is(err, unix.ENOSPC)
}

func (r *reserve) release() {
	r.mu.Lock()
	defer r.mu.Unlock()
	_ = os.Truncate(r.path(), 0) // without one, the caller's next try fails as the first did
	r.renewLater()
}

// close leaves the space set aside for the next daemon.
func (r *reserve) close() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.closed = true
}
