package deltafs

import (
	"cmp"
	"slices"

	"golang.org/x/sys/unix"
)

// spare is a mount on an empty layer and some others, made in the background. A freeze fills the
// empty layer, and a restore leaves it empty. Without a spare, both mount for themselves.
type spare struct {
	layers Layers
	ready  chan struct{}
	mount  *Mount // nil if mounting failed
}

// prepareSpares replaces the spares by ones for the likeliest switches: a freeze, which adopts
// finished merges, and a restore to the current layers, which does not.
func (v *Volume) prepareSpares(restoreIsLikely bool) {
	v.retireSpares()
	shortened := v.compactor.shorten(v.layers)
	v.startSpare(shortened)
	if restoreIsLikely && len(shortened) < len(v.layers) {
		v.startSpare(v.layers)
	}
}

func (v *Volume) startSpare(layers Layers) {
	s := &spare{layers: layers, ready: make(chan struct{})}
	v.spares = append(v.spares, s)
	go func() {
		defer close(s.ready)
		s.mount, _ = v.mountUnderEmptyLayer(layers) // the switch meets the same error, and reports it
	}()
}

func (s *spare) wait() *Mount {
	<-s.ready
	return s.mount
}

// takeSpare returns the spare on exactly these layers, or nil.
func (v *Volume) takeSpare(layers Layers) *Mount {
	for i, s := range v.spares {
		if slices.Equal(s.layers, layers) {
			v.spares = slices.Delete(v.spares, i, i+1)
			return s.wait()
		}
	}
	return nil
}

func (v *Volume) retireSpares() {
	for _, s := range v.spares {
		v.reaper.retireWhenReady(s.wait)
	}
	v.spares = nil
}

func (v *Volume) mountUnderEmptyLayer(layers Layers) (*Mount, error) {
	id := newID()
	if err := unix.Mkdirat(v.dirFD, layersDir+"/"+id, 0o700); err != nil {
		return nil, err
	}
	m, err := v.mountWritable(lowerDirs(slices.Concat(Layers{id}, layers)))
	if err != nil {
		return nil, cmp.Or(err, unix.Unlinkat(v.dirFD, layersDir+"/"+id, unix.AT_REMOVEDIR))
	}
	m.emptyLayer = id
	return m, nil
}
