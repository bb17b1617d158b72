from hangdoctor.plugin import Plugin

plugin = Plugin("mpi4py")
