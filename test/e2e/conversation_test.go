package e2e_test

import (
	"io"
	"os"
	"strings"
	"sync"
	"testing"

	v1 "github.com/deltabox/deltabox/api/deltabox/v1"
	"github.com/deltabox/deltabox/client"
)

// conversation is a streaming command that a test types to and reads from.
type conversation struct {
	*client.Running
	t    *testing.T
	keys *os.File

	mu     sync.Mutex
	unread []byte
}

func converse(t *testing.T, start func(keys io.Reader, screen io.Writer) (*client.Running, error)) *conversation {
	t.Helper()
	reader, writer, err := os.Pipe()
	must(t, err)
	t.Cleanup(func() {
		writer.Close()
		reader.Close()
	})
	c := &conversation{t: t, keys: writer}
	c.Running, err = start(reader, c)
	must(t, err)
	return c
}

func (b box) stream(command client.Command) *conversation {
	b.t.Helper()
	return converse(b.t, func(keys io.Reader, screen io.Writer) (*client.Running, error) {
		command.Stdin, command.Stdout, command.Stderr = keys, screen, screen
		return b.Start(limited(b.t), command)
	})
}

func (b box) attach() *conversation {
	b.t.Helper()
	return converse(b.t, func(keys io.Reader, screen io.Writer) (*client.Running, error) {
		return b.Attach(limited(b.t), &v1.TerminalSize{Rows: 40, Columns: 400}, keys, screen)
	})
}

func (c *conversation) Write(output []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.unread = append(c.unread, output...)
	return len(output), nil
}

func (c *conversation) say(line string) {
	c.t.Helper()
	_, err := c.keys.WriteString(line + "\n")
	must(c.t, err)
}

// expect waits for text, and returns the output that came before it.
func (c *conversation) expect(text string) (before string) {
	c.t.Helper()
	eventually(c.t, "the output "+text, func() (any, bool) {
		c.mu.Lock()
		defer c.mu.Unlock()
		var after string
		var found bool
		if before, after, found = strings.Cut(string(c.unread), text); found {
			c.unread = []byte(after)
		}
		return before, found
	})
	return before
}

func (c *conversation) exit() *v1.Exit {
	c.t.Helper()
	exit, err := c.Wait()
	must(c.t, err)
	return exit
}
