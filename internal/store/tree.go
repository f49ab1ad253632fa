package store

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/deltabox/deltabox/internal/deltacr"
	"github.com/deltabox/deltabox/internal/pages"
)

// Tree is the checkpoints of one sandbox. One goroutine at a time may change it, while any reads it.
type Tree struct {
	dir      string
	log      *journal
	headFile *os.File
	pages    *pages.Store
	nextSlot pages.Slot

	mu      sync.RWMutex
	all     []*Checkpoint
	byID    map[string]int
	byLabel map[string]*Checkpoint
	head    *Checkpoint
}

// entry is a record of the journal.
type entry struct {
	Checkpoint *Checkpoint
	Parent     string
	Processes  *deltacr.Stored
	NextSlot   pages.Slot
}

// The head file has two numbers: how many checkpoints there were at the last rollback, and its target's
// place among them. A later checkpoint is the head by being the last.
const headSize = 8

func loadTree(dir string) (_ *Tree, err error) {
	t := &Tree{dir: dir, byID: map[string]int{}, byLabel: map[string]*Checkpoint{}}
	if t.log, err = openJournal(filepath.Join(dir, logFile), t.replay); err != nil {
		return nil, err
	}
	var head [headSize]byte
	if t.headFile, err = os.OpenFile(filepath.Join(dir, headFile), os.O_RDWR, 0); err == nil {
		_, err = t.headFile.ReadAt(head[:], 0)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("read the head: %w", err), t.Close())
	}
	if count, place := binary.LittleEndian.Uint32(head[:]), binary.LittleEndian.Uint32(head[4:]); int(count) == len(t.all) && place < count {
		t.head = t.all[place]
	}
	return t, nil
}

func (t *Tree) replay(e *entry) (err error) {
	c := e.Checkpoint
	if c == nil || e.Processes == nil {
		return errors.New("it is incomplete")
	}
	if c.Parent = t.Find(e.Parent); c.Parent == nil && e.Parent != "" {
		return fmt.Errorf("its parent %s is missing", e.Parent)
	}
	if c.Processes, err = e.Processes.Load(c.Parent.processes()); err == nil {
		t.insert(c)
		t.nextSlot = e.NextSlot
	}
	return err
}

func (c *Checkpoint) processes() *deltacr.State {
	if c == nil {
		return nil
	}
	return c.Processes
}

func (t *Tree) insert(c *Checkpoint) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.byID[c.ID], t.all, t.head = len(t.all), append(t.all, c), c
	if c.Label != "" {
		t.byLabel[c.Label] = c
	}
}

// Pages returns the store of the checkpoints' memory.
func (t *Tree) Pages() (_ *pages.Store, err error) {
	if t.pages == nil {
		t.pages, err = pages.Open(filepath.Join(t.dir, pagesFile), t.nextSlot)
	}
	return t.pages, err
}

// Add stores a child of the head, which becomes the head. It follows Pages.
func (t *Tree) Add(c *Checkpoint) error {
	e := entry{Checkpoint: c, NextSlot: t.pages.Next()}
	if c.Parent = t.Head(); c.Parent != nil {
		e.Parent = c.Parent.ID
	}
	e.Processes = c.Processes.Store(c.Parent.processes())
	if err := t.log.append(&e); err != nil {
		return fmt.Errorf("store the checkpoint: %w", err)
	}
	t.insert(c)
	return nil
}

// SetHead takes effect even if it cannot be written down.
func (t *Tree) SetHead(c *Checkpoint) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.head == c {
		return nil
	}
	t.head = c
	head := binary.LittleEndian.AppendUint32(nil, uint32(len(t.all)))
	_, err := t.headFile.WriteAt(binary.LittleEndian.AppendUint32(head, uint32(t.byID[c.ID])), 0)
	return err
}

// Head returns the checkpoint last added or rolled back to, or nil.
func (t *Tree) Head() *Checkpoint {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.head
}

// All returns the checkpoints, oldest first.
func (t *Tree) All() []*Checkpoint {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return slices.Clip(t.all)
}

// Find returns the checkpoint with an id or else a label, or nil.
func (t *Tree) Find(name string) *Checkpoint {
	t.mu.RLock()
	defer t.mu.RUnlock()
	if place, ok := t.byID[name]; ok {
		return t.all[place]
	}
	return t.byLabel[name]
}

// Close leaves the checkpoints readable, but not their memory.
func (t *Tree) Close() error {
	errs := []error{t.log.file.Close()}
	if t.headFile != nil {
		errs = append(errs, t.headFile.Close())
	}
	if t.pages != nil {
		errs = append(errs, t.pages.Close())
	}
	return errors.Join(errs...)
}
