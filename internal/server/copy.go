package server

import (
	"cmp"
	"context"
	"io"

	"connectrpc.com/connect"

	v1 "github.com/deltabox/deltabox/api/deltabox/v1"
)

func (s *service) CopyIn(ctx context.Context, stream *connect.ClientStream[v1.CopyInRequest]) (*v1.CopyInResponse, error) {
	if !stream.Receive() {
		return nil, cmp.Or(stream.Err(), invalid("the stream is empty"))
	}
	first := stream.Msg()
	box, err := s.fleet.Find(first.Sandbox)
	if err != nil {
		return nil, err
	}
	return new(v1.CopyInResponse), box.CopyIn(ctx, first.Path, &tarReceiver{stream, first.Tar})
}

type tarReceiver struct {
	stream *connect.ClientStream[v1.CopyInRequest]
	unread []byte
}

func (r *tarReceiver) Read(data []byte) (int, error) {
	for len(r.unread) == 0 {
		if !r.stream.Receive() {
			return 0, cmp.Or(r.stream.Err(), io.EOF)
		}
		r.unread = r.stream.Msg().Tar
	}
	n := copy(data, r.unread)
	r.unread = r.unread[n:]
	return n, nil
}

func (s *service) CopyOut(ctx context.Context, request *v1.CopyOutRequest, stream *connect.ServerStream[v1.CopyOutResponse]) error {
	box, err := s.fleet.Find(request.Sandbox)
	if err != nil {
		return err
	}
	return box.CopyOut(ctx, request.Path, tarSender{stream})
}

type tarSender struct {
	stream *connect.ServerStream[v1.CopyOutResponse]
}

func (s tarSender) Write(data []byte) (int, error) {
	return len(data), s.stream.Send(&v1.CopyOutResponse{Tar: data})
}
