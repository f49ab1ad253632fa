package pages

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/deltabox/deltabox/internal/kernel"
)

const (
	// The file is mapped a chunk at a time.
	chunkSlots = 1 << 16
	chunkSize  = chunkSlots * kernel.PageSize

	// Bounds on how many slots are kept warm ahead of the end, and how many are warmed at a time.
	minWarm  = 1 << 10
	maxWarm  = 1 << 15
	warmStep = 1 << 8
	// warmDelay keeps warming off the processors until the caller has its answer.
	warmDelay = time.Millisecond
)

// Store is a file of pages, mapped so that they move between it and a process in one copy. Slot n is
// at offset n times the page size. The methods are for one goroutine at a time.
type Store struct {
	file *os.File
	next Slot

	// First touching a page costs many times more than copying it, so that is done ahead.
	warming sync.WaitGroup
	mu      sync.Mutex // guards the rest
	chunks  [][]byte
	backed  Slot // slots below it have disk space
	warm    Slot // slots below it are in memory and writable
	goal    Slot // where warming stops
	busy    bool
}

// Open opens or creates a store whose slots from next onwards are free.
func Open(path string, next Slot) (*Store, error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	next = max(next, 1)
	s := &Store{file: file, next: next, backed: next, warm: next}
	info, err := file.Stat()
	if err == nil && next > 1 && info.Size() < offset(next) {
		err = fmt.Errorf("%s is damaged: it has %d bytes, and checkpoints use %d", path, info.Size(), offset(next))
	}
	if err == nil {
		err = s.mapThrough(next)
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return s, nil
}

// Next returns the first free slot.
func (s *Store) Next() Slot { return s.next }

// Append claims n consecutive slots and returns the first. Writing to them cannot run out of space.
func (s *Store) Append(n int) (Slot, error) {
	if uint64(s.next)+uint64(n)+maxWarm >= uint64(Unknown) {
		return 0, fmt.Errorf("the page store has reached its limit of 16 TiB: %w", unix.ENOSPC)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.back(s.next + Slot(n)); err != nil {
		return 0, fmt.Errorf("save %d bytes of memory: %w", n*kernel.PageSize, err)
	}
	s.next += Slot(n)
	return s.next - Slot(n), nil
}

// Bytes returns the memory of n slots from first, or of as many of them as are contiguous.
func (s *Store) Bytes(first Slot, n int) []byte {
	s.mu.Lock()
	defer s.mu.Unlock()
	rest := s.chunks[first/chunkSlots][offset(first%chunkSlots):]
	return rest[:min(len(rest), n*kernel.PageSize)]
}

// Warm prepares, in the background, for appends of about n slots each.
func (s *Store) Warm(n int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.warm = max(s.warm, s.next)
	s.goal = s.next + Slot(min(max(2*n, minWarm), maxWarm))
	if !s.busy && s.warm+warmStep <= s.goal {
		s.busy = true
		s.warming.Go(func() {
			time.Sleep(warmDelay)
			for ahead := s.claimCold(); ahead != nil; ahead = s.claimCold() {
				// A page that this misses is faulted in by the append that needs it.
				_ = unix.Madvise(ahead, unix.MADV_POPULATE_WRITE)
			}
		})
	}
}

func (s *Store) claimCold() []byte {
	s.mu.Lock()
	defer s.mu.Unlock()
	start := s.warm
	end := (start/warmStep + 1) * warmStep
	// A full disk is reported by the append that needs the space.
	if s.busy = end <= s.goal && s.back(s.goal) == nil; !s.busy {
		return nil
	}
	s.warm = end
	return s.chunks[start/chunkSlots][offset(start%chunkSlots):][:offset(end-start)]
}

// back allocates and maps the slots below end.
func (s *Store) back(end Slot) error {
	if end <= s.backed {
		return nil
	}
	if err := unix.Fallocate(int(s.file.Fd()), 0, offset(s.backed), offset(end-s.backed)); err != nil {
		// Give back what a partial allocation took, since the disk is short of it.
		_ = s.file.Truncate(offset(s.backed))
		return err
	}
	if err := s.mapThrough(end); err != nil {
		return err
	}
	s.backed = end
	return nil
}

func (s *Store) mapThrough(end Slot) error {
	for len(s.chunks) <= int(end/chunkSlots) {
		chunk, err := unix.Mmap(int(s.file.Fd()), int64(len(s.chunks))*chunkSize, chunkSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
		if err != nil {
			return fmt.Errorf("map %s: %w", s.file.Name(), err)
		}
		s.chunks = append(s.chunks, chunk)
	}
	return nil
}

// Close gives back the unused end of the file.
func (s *Store) Close() error {
	s.mu.Lock()
	s.goal = 0
	s.mu.Unlock()
	s.warming.Wait()
	var errs []error
	for _, chunk := range s.chunks {
		errs = append(errs, unix.Munmap(chunk))
	}
	return errors.Join(append(errs, s.file.Truncate(offset(s.next)), s.file.Close())...)
}

func offset(s Slot) int64 { return int64(s) * kernel.PageSize }
