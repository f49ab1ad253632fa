// Package container makes the kernel side of a sandbox: its namespaces, cgroup, seccomp filter,
// mounts and init. It starts no other process; those are cloned from init.
package container

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/deltabox/deltabox/internal/kernel"
)

// IDs is how many user and group ids a sandbox has.
const IDs = 65536

// Config describes a container.
type Config struct {
	ID       string // unique on the host
	Hostname string
	// IDBase is the host id of the guest's root. IDBase+IDs owns the user namespace, so that per-user
	// limits such as inotify instances count for each sandbox alone.
	IDBase   uint32
	ReadOnly []Bind
	// Exited is called for each child of init that ends. It must not block.
	Exited func(pid int32, status unix.WaitStatus)
}

// Bind shows a host path inside the container.
type Bind struct{ Source, Target string }

// Container is a running init and its namespaces.
type Container struct {
	config Config
	cgroup cgroup

	init   *os.Process
	initFd int // a pidfd
	userNS *os.File

	reports   *os.File // init's exit reports
	reportsMu sync.Mutex
	listener  *os.File // seccomp notifications
	advised   atomic.Bool

	fixed  []mount // what moves from root to root
	devpts int
	mqueue int
	root   *Root
	fds    []int // closed with the container
}

// Start makes a container. Its init has the host's root until a Root is entered.
func Start(config Config) (_ *Container, err error) {
	c := &Container{config: config}
	defer func() {
		if err != nil {
			err = errors.Join(err, c.Close())
		}
	}()
	if c.cgroup, err = makeCgroup(config.ID); err != nil {
		return nil, err
	}
	for _, step := range []func() error{c.startInit, c.bootInit, c.makeDev, c.makeBinds} {
		if err := step(); err != nil {
			return nil, err
		}
	}
	return c, nil
}

// UserNS returns the user namespace, which stays open as long as the container.
func (c *Container) UserNS() *os.File { return c.userNS }

// IDBase returns the host id of the guest's root.
func (c *Container) IDBase() uint32 { return c.config.IDBase }

// InitPid returns init's pid on the host.
func (c *Container) InitPid() int { return c.init.Pid }

// Alive reports whether init is running.
func (c *Container) Alive() bool { return !kernel.Ready(c.initFd, unix.POLLIN) }

// Close ends every process in the container and releases it.
func (c *Container) Close() error {
	var errs []error
	if c.init != nil {
		// The kernel kills the rest of the pid namespace, and init ends last. A tracer may have
		// reaped it already, which is no failure.
		_ = c.init.Kill()
		if _, err := c.init.Wait(); err != nil && !errors.Is(err, unix.ECHILD) {
			errs = append(errs, fmt.Errorf("wait for init: %w", err))
		}
	}
	for _, f := range []*os.File{c.reports, c.listener, c.userNS} {
		if f != nil {
			errs = append(errs, f.Close())
		}
	}
	if c.root != nil {
		c.root.Close()
	}
	for _, fd := range c.fds {
		errs = append(errs, unix.Close(fd))
	}
	return errors.Join(append(errs, c.cgroup.remove())...)
}

// keep takes the results of a call that opens a descriptor, and closes it with the container.
func (c *Container) keep(fd int, err error) (int, error) {
	if err == nil {
		c.fds = append(c.fds, fd)
	}
	return fd, err
}
