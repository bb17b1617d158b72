from hangdoctor.plugin import Plugin

plugin = Plugin("sglang")
