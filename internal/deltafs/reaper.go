package deltafs

import (
	"cmp"
	"sync"
)

// A full queue makes the next switch wait. Directories may queue for longer than mounts, since one
// large upper directory takes seconds to delete.
const (
	unmountQueue = 8
	deleteQueue  = 256
	// With two, a mount on which many files were looked up does not hold up the queue.
	unmounters = 2
)

// reaper unmounts retired mounts and deletes their directories, off the caller's path.
type reaper struct {
	toUnmount chan func() *Mount
	toDelete  chan *Mount
	pending   sync.WaitGroup

	mu  sync.Mutex
	err error // the first
}

func newReaper() *reaper {
	r := &reaper{toUnmount: make(chan func() *Mount, unmountQueue), toDelete: make(chan *Mount, deleteQueue)}
	for range unmounters {
		go r.unmountAll()
	}
	go r.deleteAll()
	return r
}

func (r *reaper) retire(m *Mount) { r.retireWhenReady(func() *Mount { return m }) }

// retireWhenReady retires the mount that wait returns, if any.
func (r *reaper) retireWhenReady(wait func() *Mount) {
	r.pending.Add(1)
	r.toUnmount <- wait
}

func (r *reaper) unmountAll() {
	for wait := range r.toUnmount {
		if m := wait(); m != nil {
			err := m.detach()
			if err == nil {
				r.toDelete <- m
				continue
			}
			r.note(err)
		}
		r.pending.Done()
	}
}

func (r *reaper) deleteAll() {
	for m := range r.toDelete {
		r.note(m.deleteDirs())
		r.pending.Done()
	}
}

func (r *reaper) note(err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.err = cmp.Or(r.err, err)
}

// drain waits until every retired mount is gone.
func (r *reaper) drain() { r.pending.Wait() }

func (r *reaper) stop() error {
	r.drain()
	close(r.toUnmount)
	close(r.toDelete)
	return r.err
}
