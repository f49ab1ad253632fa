package deltafs

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

const (
	// hostHeadroom is what must stay free around an image. XFS shuts down when a write to its
	// device fails, so new layers are refused well before that.
	hostHeadroom = 256 << 20
	reserveSize  = 8 << 20
	reserveFile  = ".reserve"
)

// reserve is space that is set aside so that a full store can still mount a rollback.
type reserve struct{ held atomic.Bool }

func freeSpace(dir string) (uint64, error) {
	var fs unix.Statfs_t
	err := unix.Statfs(dir, &fs)
	return fs.Bavail * uint64(fs.Bsize), err
}

// checkHostSpace notices when something else has filled the disk beneath a sparse image.
func (s *Store) checkHostSpace() error {
	if s.backing != inImage {
		return nil
	}
	free, err := freeSpace(s.dir)
	if err == nil && free < hostHeadroom {
		return fmt.Errorf("only %d MiB are free beneath the store's image: %w", free>>20, unix.ENOSPC)
	}
	return err
}

func (s *Store) nearlyFull() bool {
	var fs unix.Statfs_t
	if unix.Statfs(s.path(volumesDir), &fs) != nil {
		return false
	}
	return fs.Bavail*uint64(fs.Bsize) < reserveSize || fs.Files > 0 && fs.Ffree < 64
}

// renewReserve sets the space aside if it is not, and there is plenty. Failing is harmless: the
// next switch tries again.
func (s *Store) renewReserve() {
	if s.reserve.held.Load() {
		return
	}
	if free, err := freeSpace(s.path(volumesDir)); err != nil || free < 2*reserveSize {
		return
	}
	fd, err := unix.Open(s.reservePath(), unix.O_WRONLY|unix.O_CREAT|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return
	}
	defer closeFD(fd)
	err = unix.Fallocate(fd, 0, 0, reserveSize)
	s.reserve.held.Store(!errors.Is(err, unix.ENOSPC))
}

func (s *Store) releaseReserve() {
	_ = os.Truncate(s.reservePath(), 0) // without one, the caller's next try fails as the first did
	s.reserve.held.Store(false)
}

func (s *Store) reservePath() string { return filepath.Join(s.dir, volumesDir, reserveFile) }

// explain names the action that failed and, for a full store, the remedy.
func (s *Store) explain(action string, err error) error {
	if errors.Is(err, unix.ENOSPC) {
		return fmt.Errorf("%s: %w; delete files or sandboxes, or free space in %s", action, err, s.dir)
	}
	return fmt.Errorf("%s: %w", action, err)
}
