package deltacr

import (
	"cmp"
	"errors"
	"slices"
	"sync"

	"github.com/deltabox/deltabox/internal/container"
	"github.com/deltabox/deltabox/internal/kernel"
	"github.com/deltabox/deltabox/internal/ptrace"
)

// Capture is a checkpoint in the making. It can be given up at any point before Keep.
type Capture struct {
	stopped *Stopped
	state   *State
	loose   map[*MappedFile]looseFile
	// saving gives the memory that is on its way into the store. It is nil before that starts, and after it ends.
	saving func() []*saving
}

// Describe saves all but the memory and starts on that, or refuses. AwaitMemory must follow a success.
// filesChanged says whether any file may have changed since the root was entered.
func (s *Stopped) Describe(filesChanged bool) (_ *Capture, err error) {
	if s.running != nil {
		return nil, s.running
	}
	s.mapped = newFileFinder(filesChanged)
	c := &Capture{stopped: s, state: &State{Kernel: kernelName(), LastPid: s.lastPid}, loose: map[*MappedFile]looseFile{}}
	defer func() {
		if err != nil {
			_, _ = c.AwaitMemory() // the next checkpoint gets the good of it
		}
	}()
	alive := living(s.processes)
	for _, p := range s.processes {
		c.state.Processes = append(c.state.Processes, &p.now)
	}
	// Each stage can run only on processes in which the one before has found nothing wrong.
	for _, stage := range []func() error{
		func() error { return each(s.processes, s.identify) },
		func() error { return c.prepare(alive) },
		func() error { return c.startMemory(alive, false) },
		func() error { return s.observeDescriptors(alive) },
		func() error { return s.inspect(alive) },
		func() error { return c.startMemory(alive, true) },
		func() error { return each(alive, c.describe) },
		func() error { return s.saveDescriptors(c.state) },
		s.checkNoIPC,
		func() error { return errors.Join(s.savePipes(c.state), s.saveTerminals(c.state)) },
		func() error { return each(alive, (*process).savePending) },
	} {
		if err := stage(); err != nil {
			return nil, err
		}
		for _, p := range s.processes {
			if p.unsaveable != nil {
				return nil, p.unsaveable
			}
		}
	}
	_, err = planHistory(c.state.Processes)
	return c, err
}

func (c *Capture) prepare(alive []*process) error {
	for _, p := range alive {
		c.stopped.findSpace(p)
	}
	c.stopped.walkAhead(alive)
	// Only a new process can have come to share something.
	if slices.ContainsFunc(alive, func(p *process) bool { return p.space == nil }) {
		if err := checkUnshared(alive); err != nil {
			return err
		}
	}
	return each(alive, func(p *process) error {
		err := p.prepare()
		if errors.Is(err, ptrace.ErrStubDisplaced) {
			p.cannotSave("%v", err)
			return nil
		}
		return err
	})
}

// startMemory begins to save pages as early as it can. A new process must have been inspected first.
func (c *Capture) startMemory(alive []*process, inspected bool) error {
	s := c.stopped
	if c.saving != nil || !inspected && slices.ContainsFunc(alive, func(p *process) bool { return p.space == nil }) {
		return nil
	}
	if err := each(alive, func(p *process) error {
		if p.space == nil {
			if err := s.newSpace(p, NewID()); err != nil {
				return err
			}
		}
		return inOrder(func() error { return s.observeMappings(p) }, func() error { return p.unsaveable }, p.trackNewAreas)
	}); err != nil {
		return err
	}
	c.saving = sync.OnceValue(func() (all []*saving) {
		for _, p := range alive {
			all = append(all, s.startSaving(p))
		}
		return all
	})
	start := c.saving
	s.background.Go(func() { start() })
	return nil
}

func (c *Capture) describe(p *process) (err error) {
	s := c.stopped
	if err := inOrder(p.saveRegisters, p.observeDir, func() error { return s.findLooseFiles(p, c.loose) }); err != nil {
		return err
	}
	s.checkDir(p)
	p.now.Image, p.now.Auxv, p.now.Exe, p.now.Mappings = p.space.image, p.space.auxv, p.space.exe, p.space.mappings
	p.now.Command, err = p.host.Command()
	return err
}

// Held returns the regular files that are open or follow their mappings, and whether a process is
// midway through a directory.
func (c *Capture) Held() (paths []string, midDirectory bool) {
	for _, f := range c.state.Files {
		if f.Kind == regularFile && c.stopped.container.Layered(f.Path) {
			paths = append(paths, f.Path)
		}
		midDirectory = midDirectory || len(f.Unread) > 0
	}
	for _, p := range c.state.Processes {
		for _, m := range p.Mappings {
			if m.Flags&follows != 0 {
				paths = append(paths, m.File.Path)
			}
		}
	}
	slices.Sort(paths)
	return slices.Compact(paths), midDirectory
}

// AwaitMemory returns the size of the pages that had changed, once they are saved.
func (c *Capture) AwaitMemory() (bytes uint64, err error) {
	if c.saving == nil {
		return 0, nil
	}
	for _, v := range c.saving() {
		err, bytes = cmp.Or(err, v.process.wrap(v.finish())), bytes+uint64(v.count)*kernel.PageSize
	}
	c.saving = nil
	return bytes, err
}

// Finish returns the state, given the layers that hold the files of the same instant, and the size of
// the mapped files that it had to copy.
func (c *Capture) Finish(layers []string) (_ *State, bytes uint64, err error) {
	for f, loose := range c.loose {
		count, err := c.stopped.anchor(f, loose, layers)
		if bytes += uint64(count) * kernel.PageSize; err != nil {
			return nil, 0, err
		}
	}
	// The state gets its own copies, since the operation goes on with these.
	state := *c.state
	state.Processes = nil
	for _, p := range c.state.Processes {
		saved := *p
		saved.Threads = slices.Clone(p.Threads)
		state.Processes = append(state.Processes, &saved)
	}
	c.state = &state
	return c.state, bytes, nil
}

// Keep declares that the state has been stored, so that later ones can rely on it.
func (c *Capture) Keep() {
	for f := range c.loose {
		f.anchored = true
	}
}

// PrepareMove follows Finish. It plans how the processes get to a root that has the same files, or,
// if root is the present one, only what upkeep they need.
func (c *Capture) PrepareMove(root *container.Root) (*Restore, error) {
	r := c.stopped.newRestore(c.state)
	r.moving = true
	for _, m := range r.members {
		if m.process = r.live[m.target.Pid]; !m.target.Zombie {
			m.markFragments()
		}
	}
	for id := range r.files.pipes {
		r.keepsPipe[id] = true
	}
	for index := range r.files.terminals {
		r.keepsTerminal[index] = true
	}
	return r, r.Open(Files{Root: root})
}
