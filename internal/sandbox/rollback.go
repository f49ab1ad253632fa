package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/deltabox/deltabox/internal/container"
	"github.com/deltabox/deltabox/internal/deltacr"
	"github.com/deltabox/deltabox/internal/deltafs"
	"github.com/deltabox/deltabox/internal/store"
)

// Rollback says what a rollback did.
type Rollback struct {
	deltacr.Outcome
	Target   *store.Checkpoint
	Switched bool
	Duration time.Duration
	Warnings []string
}

// needsRestart is a failure that only a new instance can get past.
type needsRestart struct{ error }

// Rollback returns the sandbox's files and processes to a checkpoint together.
func (s *Sandbox) Rollback(ctx context.Context, name string, strategy deltacr.Strategy) (*Rollback, error) {
	for _, l := range []lock{s.whole, s.busy} {
		if err := l.acquire(ctx); err != nil {
			return nil, err
		}
		defer l.release()
	}
	if s.unusable != nil {
		return nil, s.unusable
	}
	start := time.Now()
	target, err := s.find(name)
	if err != nil {
		return nil, err
	}
	done, err := s.rollBack(target, strategy)
	if err != nil {
		return nil, fmt.Errorf("roll back %s to %s: %w", s.Name, target.ID, err)
	}
	s.discardOrphans()
	if err := s.tree.SetHead(target); err != nil {
		done.Warnings = append(done.Warnings, fmt.Sprintf("the new head could not be written down: %v", err))
	}
	if target.FilesOnly {
		done.Warnings = append(done.Warnings, fmt.Sprintf("checkpoint %s has only files, so all processes were ended", target.ID))
	}
	if warning := s.running.Load().commands.unattendedLine(); warning != "" {
		done.Warnings = append(done.Warnings, warning)
	}
	if s.running.Load().baseChanged() {
		done.Warnings = append(done.Warnings, "the base has changed on the host since the sandbox was created, and checkpoints do not hold it")
	}
	done.Target, done.Duration = target, time.Since(start)
	return done, nil
}

// baseChanged looks at most once a second.
func (in *instance) baseChanged() bool {
	if time.Since(in.baseChecked) > time.Second {
		in.baseDiffers, in.baseChecked = in.volume.BaseChanged(), time.Now()
	}
	return in.baseDiffers
}

// find takes an id, a label or BOX:LABEL.
func (s *Sandbox) find(name string) (*store.Checkpoint, error) {
	if s.tree == nil {
		return nil, fail(ErrUnavailable, "sandbox %s cannot be opened", s.Name)
	}
	for _, candidate := range []string{name, strings.TrimPrefix(name, s.Name+":")} {
		if c := s.tree.Find(candidate); c != nil {
			return c, nil
		}
	}
	return nil, notFound("%s has no checkpoint %.220q", s.Name, name)
}

func (s *Sandbox) rollBack(target *store.Checkpoint, strategy deltacr.Strategy) (done *Rollback, err error) {
	in, ended := s.alive(), 0
	if in == nil && strategy == deltacr.PatchOnly && len(target.Processes.Processes) > 0 {
		return nil, deltacr.NotPatchable("it is not running")
	}
	if in != nil {
		done, err = in.rollBack(target, strategy, false)
		for range attempts - 1 {
			if deltacr.Disturbed(err) {
				done, err = in.rollBack(target, strategy, false)
			}
		}
		if _, restart := errors.AsType[needsRestart](err); !restart {
			return done, err
		}
		log.Printf("%s restarts to reach %s: %v", s.Name, target.ID, err)
		ended = max(len(in.engine.List())-len(target.Processes.Processes), 0)
		in.commands.endAll(rolledBack)
	}
	done = &Rollback{Switched: true}
	if err != nil {
		done.Warnings = []string{fmt.Sprintf("the sandbox was restarted to get there, because %v", err)}
	}
	done.Outcome, err = s.restart(target, "the sandbox restarted for a rollback")
	done.Ended = ended
	return done, err
}

// rollBack changes nothing if it fails, unless the error is a needsRestart. fresh says that the instance
// has only just been started on the target's files.
func (in *instance) rollBack(target *store.Checkpoint, strategy deltacr.Strategy, fresh bool) (*Rollback, error) {
	done := new(Rollback)
	return done, in.engine.Stop(func(stopped *deltacr.Stopped) error {
		if err := stopped.Unstoppable(); err != nil && strategy != deltacr.PatchOnly {
			return needsRestart{err}
		}
		var files layerSwitch
		views := views{in.volume, map[string]*os.File{}}
		defer views.close()
		restore, err := in.prepareRollback(stopped, target, strategy, fresh, &files, &views)
		if err != nil {
			if err = errors.Join(err, files.abort()); errors.Is(err, unix.ENOSPC) && strategy != deltacr.PatchOnly {
				// A restart deletes the live files first.
				return needsRestart{err}
			}
			return err
		}
		done.Switched = files.Switch != nil
		done.Outcome, err = restore.Apply()
		if err := errors.Join(err, files.commit(in)); err != nil {
			stopped.KillAll()
			return needsRestart{err}
		}
		in.commands.restore(target, done.Revived)
		return nil
	})
}

func (in *instance) prepareRollback(stopped *deltacr.Stopped, target *store.Checkpoint, strategy deltacr.Strategy, fresh bool,
	files *layerSwitch, views *views) (*deltacr.Restore, error) {
	changed, err := in.volume.Changed()
	if err != nil {
		return nil, needsRestart{err}
	}
	mounted := make(chan error, 1)
	if fresh || !changed && slices.Equal(in.volume.Layers(), target.Layers) {
		mounted <- nil
	} else {
		restore := func() (*deltafs.Switch, error) { return in.volume.Restore(target.Layers) }
		go func() { mounted <- files.begin(in.container, restore) }()
	}
	restore, err := stopped.PlanRestore(target.Processes, changed, strategy)
	if err := cmp.Or(err, <-mounted); err != nil {
		return nil, err
	}
	return restore, restore.Open(deltacr.Files{Root: files.rootIn(in.container), View: views.open})
}

// views are read-only mounts of earlier checkpoints, for the files that processes mapped from them.
type views struct {
	volume *deltafs.Volume
	roots  map[string]*os.File
}

func (v *views) open(layers []string) (*os.File, error) {
	key := strings.Join(layers, "/")
	if root := v.roots[key]; root != nil {
		return root, nil
	}
	m, err := v.volume.View(layers)
	if err != nil {
		return nil, err
	}
	defer m.Close()
	root, err := container.AsRoot(m.Root)
	if err == nil {
		v.roots[key] = root
	}
	return root, err
}

func (v *views) close() {
	for _, root := range v.roots {
		_ = root.Close() // what is mapped from it keeps it mounted
	}
}
