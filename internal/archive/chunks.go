package archive

import "io"

// FromChunks returns a stream that arrives in messages: first, and then whatever next gives, until it fails.
func FromChunks(first []byte, next func() ([]byte, error)) io.Reader { return &chunks{first, next} }

type chunks struct {
	unread []byte
	next   func() ([]byte, error)
}

func (c *chunks) Read(data []byte) (n int, err error) {
	for len(c.unread) == 0 {
		if c.unread, err = c.next(); err != nil {
			return 0, err
		}
	}
	n = copy(data, c.unread)
	c.unread = c.unread[n:]
	return n, nil
}
