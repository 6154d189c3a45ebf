import signal

# A shell starts a background job with SIGINT ignored. The programs that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
