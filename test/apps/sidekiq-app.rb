# Job classes for a Sidekiq process. Run as a program, it is their client, and prints what it saw as JSON.
require "sidekiq"
require "sidekiq/api"
require "sidekiq/scheduled"

class Stamp
  include Sidekiq::Worker

  def perform(label)
    Sidekiq.redis { |connection| connection.hincrby("stamps", label, 1) }
  end
end

class Jam
  include Sidekiq::Worker

  def perform
    raise IOError, "jammed"
  end
end

if $PROGRAM_NAME == __FILE__
  Stamp.perform_async("default")
  Stamp.set(queue: "bulk").perform_async("bulk")
  Stamp.perform_in(0.05, "scheduled")
  Jam.perform_async

  stamps = {}
  until stamps.size == 3 && Sidekiq::RetrySet.new.size == 1 && Sidekiq::ProcessSet.new.any?
    sleep 0.05
    # The process's own poller first looks at the schedule after ten seconds or more.
    Sidekiq::Scheduled::Enq.new.enqueue_jobs(["schedule"])
    stamps = Sidekiq.redis { |connection| connection.hgetall("stamps") }
  end
  stats = Sidekiq::Stats.new
  puts JSON.generate(
    stamps: stamps,
    retries: Sidekiq::RetrySet.new.map { |job| job["error_message"] },
    queues: Sidekiq::ProcessSet.new.map { |process| process["queues"] },
    waiting: stats.enqueued + stats.scheduled_size
  )
end
