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
)

// reaper unmounts retired mounts and deletes their directories, off the caller's path.
type reaper struct {
	toUnmount chan func() *Mount
	toDelete  chan *Mount
	pending   sync.WaitGroup

	// The first error of each stage, read once nothing is pending.
	unmountErr, deleteErr error
}

func newReaper() *reaper {
	r := &reaper{toUnmount: make(chan func() *Mount, unmountQueue), toDelete: make(chan *Mount, deleteQueue)}
	go r.unmountAll()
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
	defer close(r.toDelete)
	for wait := range r.toUnmount {
		if m := wait(); m != nil {
			err := m.detach()
			if err == nil {
				r.toDelete <- m
				continue
			}
			r.unmountErr = cmp.Or(r.unmountErr, err)
		}
		r.pending.Done()
	}
}

func (r *reaper) deleteAll() {
	for m := range r.toDelete {
		r.deleteErr = cmp.Or(r.deleteErr, m.deleteDirs())
		r.pending.Done()
	}
}

// drain waits until every retired mount is gone.
func (r *reaper) drain() { r.pending.Wait() }

func (r *reaper) stop() error {
	r.drain()
	close(r.toUnmount)
	return cmp.Or(r.unmountErr, r.deleteErr)
}
