// Package e2e_test drives real daemons through the Go client. The programs in testdata run inside
// the sandboxes; testdata/lib/guest.h describes them.
package e2e_test

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
)

var seed = flag.Uint64("seed", 1, "seed of the random tests")

// scratch holds the built programs and every daemon's home.
var scratch string

func deltaboxBinary() string { return filepath.Join(scratch, "deltabox") }
func programsOnHost() string { return filepath.Join(scratch, "programs") }

func TestMain(m *testing.M) {
	if os.Geteuid() != 0 {
		fmt.Fprintln(os.Stderr, "the end-to-end tests need root")
		if os.Getenv("CI") != "" {
			os.Exit(1)
		}
		return
	}
	if err := run(m); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(m *testing.M) (err error) {
	if scratch, err = os.MkdirTemp("", "deltabox-e2e-"); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(scratch)) }()
	if err := errors.Join(os.Chmod(scratch, 0o755), build()); err != nil {
		return err
	}
	m.Run()
	if shared != nil {
		return shared.stop()
	}
	return nil
}

func build() error {
	var wait sync.WaitGroup
	var goErr error
	wait.Go(func() {
		goErr = runOnHost("env", "CGO_ENABLED=0", "go", "build", "-o", deltaboxBinary(), "github.com/deltabox/deltabox/cmd/deltabox")
	})
	cErr := compilePrograms()
	wait.Wait()
	return errors.Join(goErr, cErr)
}

func compilePrograms() error {
	objects := filepath.Join(scratch, "objects")
	if err := errors.Join(os.Mkdir(objects, 0o755), os.Mkdir(programsOnHost(), 0o755)); err != nil {
		return err
	}
	// From an archive, main.o is linked only into programs that have no main of their own.
	library := filepath.Join(objects, "guest.a")
	for _, dir := range []string{"lib", "state", "tools"} {
		sources, err := filepath.Glob(filepath.Join("testdata", dir, "*.c"))
		if err != nil {
			return err
		}
		for _, source := range sources {
			name := strings.TrimSuffix(filepath.Base(source), ".c")
			gcc := []string{"gcc", "-O1", "-g", "-Wall", "-Werror", "-pthread", "-Itestdata/lib", source, "-o"}
			if dir == "lib" {
				object := filepath.Join(objects, name+".o")
				err = errors.Join(runOnHost(append(gcc, object, "-c")...), runOnHost("ar", "rcs", library, object))
			} else {
				err = runOnHost(append(gcc, filepath.Join(programsOnHost(), name), library)...)
			}
			if err != nil {
				return err
			}
		}
	}
	return errors.Join(runOnHost("cp", "testdata/ledger.py", programsOnHost()), runOnHost("chmod", "-R", "a+rX", programsOnHost()))
}

func runOnHost(argv ...string) error {
	if output, err := exec.Command(argv[0], argv[1:]...).CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", strings.Join(argv, " "), err, output)
	}
	return nil
}
