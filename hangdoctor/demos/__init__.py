"""Small real jobs that hang, for `hangdoctor demo`. Each is copied out and run as a script."""
