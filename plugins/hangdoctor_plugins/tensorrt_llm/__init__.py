from hangdoctor.plugin import Plugin

plugin = Plugin("tensorrt_llm")
