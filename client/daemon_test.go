package client

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"connectrpc.com/connect"

	v1 "github.com/deltabox/deltabox/api/deltabox/v1"
	"github.com/deltabox/deltabox/api/deltabox/v1/deltaboxv1connect"
	"github.com/deltabox/deltabox/internal/home"
)

func TestFailedStartIsOneLine(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("needs root")
	}
	for name, c := range map[string]struct{ script, want string }{
		"last line": {"echo starting; echo 'deltabox: no overlayfs' >&2; exit 1", "no overlayfs"},
		"silent":    {"exit 3", "the daemon stopped while starting (exit status 3); see HOME/daemon.log"},
		"crash":     {`printf 'panic: x\n\ngoroutine 1:\nmain.go:1\n'; exit 2`, "the daemon stopped while starting (exit status 2); see HOME/daemon.log"},
		"locked at first": {
			`if mkdir "$DELTABOX_HOME/once"; then exit 75; fi; echo "$1 again in $PWD"; exit 1`,
			"daemon again in /",
		},
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			binary := filepath.Join(dir, "deltabox")
			if err := errors.Join(
				os.WriteFile(binary, []byte("#!/bin/sh\n"+c.script), 0o755),
				os.WriteFile(filepath.Join(dir, home.Log), []byte("from an earlier daemon\n"), 0o600),
			); err != nil {
				t.Fatal(err)
			}
			_, err := Connect(t.Context(), Options{Home: dir, Binary: binary})
			if want := strings.ReplaceAll(c.want, "HOME", dir); !errors.Is(err, ErrNoDaemon) || err.Error() != want {
				t.Errorf("Connect = %v, want %s", err, want)
			}
		})
	}
}

func TestNoStartTouchesNothing(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "home")
	if _, err := Connect(t.Context(), Options{Home: dir, NoStart: true}); !errors.Is(err, ErrNoDaemon) {
		t.Errorf("Connect = %v", err)
	}
	if _, err := os.Stat(dir); err == nil {
		t.Error("the home was made")
	}
}

// fullDisk makes sandboxes, and refuses every copy before reading it.
type fullDisk struct {
	deltaboxv1connect.UnimplementedDeltaBoxServiceHandler
	removed chan string
}

func (fullDisk) Create(context.Context, *v1.CreateRequest) (*v1.CreateResponse, error) {
	return &v1.CreateResponse{Sandbox: &v1.Sandbox{Name: "picked"}}, nil
}

func (fullDisk) CopyIn(context.Context, *connect.ClientStream[v1.CopyInRequest]) (*v1.CopyInResponse, error) {
	return nil, connect.NewError(connect.CodeResourceExhausted, errors.New("the disk is full"))
}

func (d fullDisk) Remove(_ context.Context, request *v1.RemoveRequest) (*v1.RemoveResponse, error) {
	d.removed <- request.Sandbox
	return &v1.RemoveResponse{}, nil
}

func TestFailedCopyRemovesTheNewSandbox(t *testing.T) {
	dir := t.TempDir()
	listener, err := home.Listen(dir)
	if err != nil {
		t.Fatal(err)
	}
	daemon := fullDisk{removed: make(chan string, 1)}
	_, handler := deltaboxv1connect.NewDeltaBoxServiceHandler(daemon)
	server := http.Server{Handler: handler}
	go func() { _ = server.Serve(listener) }()
	defer server.Close()
	c, err := Connect(t.Context(), Options{Home: dir, NoStart: true})
	if err != nil {
		t.Fatal(err)
	}

	for _, size := range []int{1, 32 << 20} {
		file := filepath.Join(dir, fmt.Sprint(size))
		if err := os.WriteFile(file, make([]byte, size), 0o644); err != nil {
			t.Fatal(err)
		}
		_, err = c.Create(t.Context(), CreateOptions{Copy: []Mapping{{file, "/file"}}})
		if !errors.Is(err, ErrExhausted) || err.Error() != "the disk is full" {
			t.Errorf("Create = %v", err)
		}
		if len(daemon.removed) != 1 || <-daemon.removed != "picked" {
			t.Error("the sandbox was left")
		}
	}
	if _, err := c.Create(t.Context(), CreateOptions{Name: "\xff"}); !errors.Is(err, ErrInvalid) {
		t.Errorf("Create with a bad name = %v", err)
	}
}
