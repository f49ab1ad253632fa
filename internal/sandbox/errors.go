package sandbox

import (
	"errors"
	"fmt"
	"io/fs"
)

// Errors wrap fs.ErrNotExist, fs.ErrExist, fs.ErrInvalid, a *deltacr.Refusal, the system's own, or one of these.
var (
	// ErrLimit means that a request is past a stated limit.
	ErrLimit = errors.New("limit exceeded")
	// ErrUnavailable means that the sandbox, or the daemon, is in no state to serve the request.
	ErrUnavailable = errors.New("unavailable")
)

// failure has a kind that does not show in its message.
type failure struct {
	kind    error
	message string
}

func (f *failure) Error() string { return f.message }
func (f *failure) Unwrap() error { return f.kind }

func fail(kind error, format string, args ...any) error {
	return &failure{kind, fmt.Sprintf(format, args...)}
}

func invalid(format string, args ...any) error  { return fail(fs.ErrInvalid, format, args...) }
func notFound(format string, args ...any) error { return fail(fs.ErrNotExist, format, args...) }
