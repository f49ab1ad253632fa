package e2e_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/deltabox/deltabox/client"
	"github.com/deltabox/deltabox/internal/home"
)

// daemon is a home and whichever process serves it. Its client outlasts restarts.
type daemon struct {
	*client.Client
	home    string
	address string // the home as this process reaches it
	pid     int
	cgroups sync.Map // names of those that its sandboxes were seen in
}

// shared serves the tests that neither stop nor measure their daemon. The first of them starts it.
var shared *daemon

var startShared = sync.OnceValue(func() (err error) {
	shared, err = startDaemon()
	return err
})

func sharedDaemon(t *testing.T) *daemon {
	t.Helper()
	must(t, startShared())
	return shared
}

func ownDaemon(t *testing.T) *daemon {
	t.Helper()
	d, err := startDaemon()
	must(t, err)
	t.Cleanup(func() { must(t, d.stop()) })
	return d
}

func startDaemon() (*daemon, error) {
	dir, err := os.MkdirTemp(scratch, "home-")
	if err != nil {
		return nil, err
	}
	d := &daemon{home: dir, address: dir}
	if err := d.connect(); err != nil {
		return nil, fmt.Errorf("%w\n%s", err, d.logFrom(0))
	}
	return d, nil
}

// connect starts a daemon if none runs.
func (d *daemon) connect() error {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	connected, err := client.Connect(ctx, client.Options{Home: d.address, Binary: deltaboxBinary(), NoStart: d.address != d.home})
	if err != nil {
		return err
	}
	if d.Client == nil {
		d.Client = connected
	}
	d.Close()
	status, err := d.Status(ctx)
	d.pid = int(status.GetPid())
	return err
}

func (d *daemon) restart(t *testing.T) (warnings []string) {
	t.Helper()
	warnings, err := d.Shutdown(limited(t), false)
	must(t, err)
	must(t, d.connect())
	return warnings
}

// stop ends the daemon for good, and fails if anything of it is left.
func (d *daemon) stop() error {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	d.noteCgroups()
	if _, err := d.Shutdown(ctx, true); err != nil {
		return errors.Join(fmt.Errorf("shut down: %w\n%s", err, d.logFrom(0)), d.kill())
	}
	return d.checkLeaks()
}

// kill sends SIGKILL, if the pid is still the daemon's.
func (d *daemon) kill() error {
	process, err := os.FindProcess(d.pid)
	if err != nil || !d.owns(d.pid) {
		return err
	}
	return process.Kill()
}

func (d *daemon) logFrom(offset int) string {
	log, _ := os.ReadFile(filepath.Join(d.address, home.Log))
	return string(log[min(offset, len(log)):])
}
