package server

import (
	"net/http"

	"github.com/deltabox/deltabox/internal/home"
	"github.com/deltabox/deltabox/internal/sandbox"
)

// withNotices sends notices as headers, which every kind of answer has, errors included.
func withNotices(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		next.ServeHTTP(w, r.WithContext(sandbox.WithNotices(r.Context(), func(line string) { w.Header().Add(home.NoticeHeader, line) })))
	})
}
