package deltafs

import (
	"context"
	"slices"
)

// Snapshot clones the upper directory into a layer, and returns the layers that equal the live
// files. The mount stays as it is, and so does the answer of [Volume.Changed]. If nothing has
// changed since the last switch, fresh is "". The clones have inode numbers of their own.
func (v *Volume) Snapshot() (layers Layers, fresh string, err error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if changed, err := v.changed(); err != nil || !changed {
		return v.layers, "", err
	}
	if layers, err = v.snapshot(); err != nil {
		return nil, "", v.store.explain("snapshot files", err)
	}
	return layers, layers[0], nil
}

func (v *Volume) snapshot() (Layers, error) {
	if v.torn {
		return nil, errTorn
	}
	below := v.layers
	if len(below) >= pushBackFrom {
		// Restoring snapshots deepens the stack with no freeze to shorten it.
		below = v.compactor.catchUp(below)
	}
	if len(below) >= maxLayers {
		return nil, v.compactor.tooDeep()
	}
	if err := v.compactor.adopt(below); err != nil {
		return nil, err
	}
	if _, err := v.linkUpAliases(); err != nil {
		return nil, err
	}
	fresh, err := v.writeLayer(context.Background(), v.livePaths(), 1)
	return slices.Concat(Layers{fresh}, below), err
}
