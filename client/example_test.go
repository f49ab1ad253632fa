package client_test

import (
	"context"
	"log"
	"os"

	"github.com/deltabox/deltabox/client"
)

// Try a risky command, and undo it if it fails.
func Example() {
	ctx := context.Background()
	daemon, err := client.Connect(ctx, client.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer daemon.Close()

	box, err := daemon.Create(ctx, client.CreateOptions{Copy: []client.Mapping{{Source: ".", Target: "/repo"}}})
	if err != nil {
		log.Fatal(err)
	}
	before, err := box.Checkpoint(ctx, client.CheckpointOptions{Label: "before"})
	if err != nil {
		log.Fatal(err)
	}
	exit, err := box.Shell(ctx, client.Line{Source: "cd /repo && make migrate", Stdout: os.Stdout, Stderr: os.Stderr})
	if err != nil {
		log.Fatal(err)
	}
	if exit.Code != 0 {
		if _, err := box.Rollback(ctx, before.Id); err != nil {
			log.Fatal(err)
		}
	}
}
