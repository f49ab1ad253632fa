// Package server is the daemon: it serves the Connect API over the engine and holds no logic.
package server

import (
	"context"
	"errors"
)

// ErrAlreadyRunning means that another daemon holds the state directory.
var ErrAlreadyRunning = errors.New("another daemon is using this state directory")

// Run serves until ctx ends or a client asks for a shutdown.
func Run(ctx context.Context, dir string) error {
	return errors.ErrUnsupported
}
