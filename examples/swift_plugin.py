"""A plugin for ms-swift.

swift sft --external_plugins examples/swift_plugin.py --optimizer adamw_mini ...
"""

import minimoment

minimoment.register()
