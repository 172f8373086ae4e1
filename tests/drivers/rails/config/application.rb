require "logger"
require "rails"
require "active_record/railtie"

class Shop < Rails::Application
  config.root = File.dirname(__dir__)
  config.load_defaults 6.1
  config.eager_load = false
  config.logger = Logger.new(nil)
  config.secret_key_base = "unused"
end
