version: v2
lint:
  use: [STANDARD]
  # Exec and Shell stream the same events, so one client loop serves both.
  except: [RPC_REQUEST_RESPONSE_UNIQUE, RPC_RESPONSE_STANDARD_NAME]
breaking:
  use: [FILE]
