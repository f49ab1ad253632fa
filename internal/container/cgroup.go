package container

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// cgroup is a container's directory in each hierarchy. They sit beneath the daemon's own, so whatever
// limits the daemon limits its sandboxes.
type cgroup []string

var ownCgroups = sync.OnceValues(func() ([]string, error) {
	membership, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return nil, err
	}
	mounts, err := mountinfo.GetMounts(mountinfo.FSTypeFilter("cgroup", "cgroup2"))
	if err != nil {
		return nil, err
	}
	return cgroupDirs(string(membership), mounts), nil
})

// cgroupDirs finds a process's directories in the unified hierarchy and the v1 controllers that we use.
func cgroupDirs(membership string, mounts []*mountinfo.Info) (dirs []string) {
	for line := range strings.Lines(membership) {
		fields := strings.SplitN(strings.TrimSuffix(line, "\n"), ":", 3)
		controllers := strings.Split(fields[1], ",")
		unified := fields[1] == ""
		if !unified && !slices.ContainsFunc(controllers, func(c string) bool { return c == "pids" || c == "memory" || c == "cpu" }) {
			continue
		}
		for _, m := range mounts {
			matches := unified && m.FSType == "cgroup2" || !unified && slices.Contains(strings.Split(m.VFSOptions, ","), controllers[0])
			if below, err := filepath.Rel(m.Root, fields[2]); matches && err == nil && filepath.IsLocal(below) {
				dirs = append(dirs, filepath.Join(m.Mountpoint, below))
				break
			}
		}
	}
	return dirs
}

func cgroupOf(id string) (g cgroup, err error) {
	parents, err := ownCgroups()
	for _, parent := range parents {
		g = append(g, filepath.Join(parent, "deltabox-"+id))
	}
	return g, err
}

func makeCgroup(id string) (cgroup, error) {
	g, err := cgroupOf(id)
	if err != nil {
		return nil, err
	}
	if len(g) == 0 {
		return nil, errors.New("no cgroup hierarchy is mounted; mount cgroup2 on /sys/fs/cgroup")
	}
	for _, dir := range g {
		if err := os.Mkdir(dir, 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
			return g, fmt.Errorf("make a cgroup: %w", err)
		}
	}
	return g, nil
}

// RemoveCgroup clears what a daemon that died left of a container.
func RemoveCgroup(id string) error {
	g, err := cgroupOf(id)
	return errors.Join(err, g.remove())
}

func (g cgroup) add(pid int) error {
	for _, dir := range g {
		if err := os.WriteFile(filepath.Join(dir, "cgroup.procs"), []byte(strconv.Itoa(pid)), 0); err != nil {
			return fmt.Errorf("join a cgroup: %w", err)
		}
	}
	return nil
}

func (g cgroup) remove() error {
	for _, dir := range g {
		err := unix.Rmdir(dir)
		// A process leaves its cgroup a moment after it can be waited for.
		for deadline := time.Now().Add(5 * time.Second); errors.Is(err, unix.EBUSY) && time.Now().Before(deadline); err = unix.Rmdir(dir) {
			time.Sleep(time.Millisecond)
		}
		if err != nil && !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("remove cgroup %s: %w", dir, err)
		}
	}
	return nil
}
