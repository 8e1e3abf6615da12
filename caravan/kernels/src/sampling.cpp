// The token is argmax(logit + temperature * noise) over what the filters leave. The noise is that
// of cluster/sampling/noise.py, and the filters are those of sampler.py, which is the reference.
//
// A row is read once, for the maximum of each block, and then only in the blocks that could matter.
// Our arithmetic rounds otherwise than numpy's, so every comparison that depends on it has a margin
// far wider than both errors. Within that margin the answer is UNDECIDED.

#include "sampling.h"

#include <algorithm>
#include <atomic>
#include <cfloat>
#include <cmath>
#include <functional>
#include <new>
#include <vector>

namespace caravan {
namespace {

// Relative margins. Scores are doubles, within 1e-15. Sums of float weights are within 1e-5.
constexpr double SCORE_MARGIN = 1e-12, MASS_MARGIN = 1e-4;
constexpr double LARGEST_NOISE = 64;
// Fewer logits than this are read sooner than sleeping threads wake.
constexpr int64_t TEAM_LOGITS = 1 << 19;
// A top-k of up to this many is listed at once.
constexpr int FEW_TOKENS = 64;

// SplitMix64
uint64_t mix(uint64_t key, uint64_t index = 1) {
    uint64_t value = key + index * 0x9E3779B97F4A7C15;
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9;
    value = (value ^ value >> 27) * 0x94D049BB133111EB;
    return value ^ value >> 31;
}

double exponential(uint64_t bits) { return -std::log((int64_t(bits >> 12) + 0.5) * 0x1p-52); }

// At least -log(exponential(bits)), with no logarithm: -log(u) is at least 1 - u.
double noise_bound(uint64_t bits) { return M_LN2 * (__builtin_clzll(~bits | 1) + 1); }

float just_above(float x) { return std::nextafter(x, INFINITY); }

struct Candidate {
    float logit;
    int32_t token;
    // The likelier comes first, and of equals the lower id.
    bool operator<(const Candidate& other) const {
        return logit > other.logit || (logit == other.logit && token < other.token);
    }
};

// The best score among the tokens that have entered.
class Race {
  public:
    explicit Race(const Draw& draw)
        : temperature_(draw.temperature),
          block_key_(mix(mix(draw.seed) ^ draw.position)),
          token_key_(mix(block_key_)) {}

    // A lower logit cannot come near the best score, even with the most noise of this block.
    double least_logit(int block) const {
        const double most_noise = std::log(BLOCK_TOKENS) + noise_bound(mix(block_key_, block));
        return near_best_ - temperature_ * most_noise;
    }

    void enter(Candidate candidate) {
        const uint64_t block_bits = mix(block_key_, candidate.token / BLOCK_TOKENS);
        double draw = 0;
        if ((block_bits ^ candidate.token) % BLOCK_TOKENS) {  // it is not its block's luckiest
            const uint64_t bits = mix(token_key_, candidate.token);
            if (candidate.logit + temperature_ * noise_bound(bits) < near_best_) return;
            draw = exponential(bits);
        }
        draw += exponential(block_bits) / BLOCK_TOKENS;
        const double score = candidate.logit - temperature_ * std::log(draw);
        second_ = std::max(second_, std::min(score, best_));
        if (score <= best_) return;
        best_ = score;
        near_best_ = score - SCORE_MARGIN * (std::abs(score) + temperature_ * LARGEST_NOISE);
        leader_ = candidate.token;
    }

    int32_t winner() const { return second_ < near_best_ ? leader_ : UNDECIDED; }

  private:
    double temperature_;
    uint64_t block_key_, token_key_;
    double best_ = -INFINITY, near_best_ = -INFINITY, second_ = -INFINITY;
    int32_t leader_ = UNDECIDED;
};

enum class Nucleus { INSIDE, OUTSIDE, UNSURE };

// Where a token lies, given the mass of those before it, and bounds on the mass of all.
Nucleus place_of(double before, double top_p, double least_total, double most_total) {
    if (before < top_p * least_total * (1 - MASS_MARGIN)) return Nucleus::INSIDE;
    return before > top_p * most_total * (1 + MASS_MARGIN) ? Nucleus::OUTSIDE : Nucleus::UNSURE;
}

// One thread's sampler, which keeps its memory from row to row.
class RowSampler {
  public:
    explicit RowSampler(const KernelSet& kernels) : kernels_(kernels) {}

    int32_t sample(const Draw& draw) {
        draw_ = draw;
        if (draw.n_tokens < 1 || !read_maxima()) return UNDECIDED;
        const auto end = maxima_.begin() + blocks_;
        best_block_ = std::max_element(maxima_.begin(), end) - maxima_.begin();
        top_ = maxima_[best_block_];
        if (!std::isfinite(top_)) return UNDECIDED;
        if (draw.top_k == 1) {
            const float* first = block_at(best_block_);
            return best_block_ * BLOCK_TOKENS +
                   (std::find(first, first + BLOCK_TOKENS, top_) - first);
        }
        float floor = -FLT_MAX;
        if (draw.min_p > 0)
            floor = std::max<double>(floor, top_ + draw.temperature * std::log(draw.min_p));
        return draw.top_k > 0 && draw.top_k < draw.n_tokens ? among_top_k(floor) : among_all(floor);
    }

  private:
    // The last block, and the maxima, are filled up to a whole block with minus infinity.
    bool read_maxima() {
        blocks_ = (draw_.n_tokens - 1) / BLOCK_TOKENS + 1;
        const int last = blocks_ - 1;
        maxima_.assign((last / BLOCK_TOKENS + 1) * BLOCK_TOKENS, -INFINITY);
        if (!kernels_.block_maxima(draw_.logits, last, maxima_.data())) return false;
        float* end =
            std::copy(draw_.logits + last * BLOCK_TOKENS, draw_.logits + draw_.n_tokens, last_);
        std::fill(end, last_ + BLOCK_TOKENS, -INFINITY);
        return kernels_.block_maxima(last_, 1, &maxima_[last]);
    }

    const float* block_at(int block) const {
        return block == blocks_ - 1 ? last_ : draw_.logits + block * BLOCK_TOKENS;
    }

    template <class Visit>
    void each_at_least(int block, double floor, Visit visit) const {
        if (maxima_[block] < floor) return;
        uint8_t places[BLOCK_TOKENS];
        const float* logits = block_at(block);
        const int count = kernels_.block_at_least(logits, floor, places);
        for (int i = 0; i < count; i++)
            visit(Candidate{logits[places[i]], block * BLOCK_TOKENS + places[i]});
    }

    // A winner of a wider set that lies in the nucleus is the nucleus's winner too. After one that
    // lies outside, only likelier tokens are left.
    int32_t among_all(float floor) {
        total_ = 0;
        while (true) {
            const int32_t token = winner_from(floor);
            if (token == UNDECIDED || draw_.top_p >= 1 || draw_.logits[token] == top_) return token;
            const Nucleus place = place_in_row(draw_.logits[token]);
            if (place != Nucleus::OUTSIDE) return place == Nucleus::INSIDE ? token : UNDECIDED;
            floor = just_above(draw_.logits[token]);
        }
    }

    int32_t winner_from(float floor) const {
        Race race(draw_);
        const auto enter = [&](Candidate candidate) { race.enter(candidate); };
        // The likeliest go first, since their score rules out most blocks.
        each_at_least(best_block_, top_, enter);
        for (int block = 0; block < blocks_; block++) {
            if (maxima_[block] < floor) continue;
            each_at_least(block, std::max<double>(floor, race.least_logit(block)), [&](auto one) {
                if (block != best_block_ || one.logit != top_) race.enter(one);
            });
        }
        return race.winner();
    }

    Mass mass_of(const float* block, float divide) const {
        return kernels_.block_mass(block, top_, draw_.temperature, divide);
    }

    // The whole row is summed only if the maxima of its blocks leave the answer open.
    Nucleus place_in_row(float logit) {
        double above = 0, read = 0, unread_maxima = 0;
        for (int block = 0; block < blocks_; block++) {
            if (maxima_[block] <= logit) continue;
            const Mass mass = mass_of(block_at(block), logit);
            above += mass.above;
            read += mass.above + mass.rest;
        }
        if (!total_) {
            for (int block = 0; block < blocks_; block += BLOCK_TOKENS)
                unread_maxima += mass_of(&maxima_[block], logit).rest;
            const double least = read + unread_maxima, most = read + BLOCK_TOKENS * unread_maxima;
            const Nucleus place = place_of(above, draw_.top_p, least, most);
            if (place != Nucleus::UNSURE) return place;
            total_ = read;
            for (int block = 0; block < blocks_; block++)
                if (maxima_[block] <= logit) total_ += mass_of(block_at(block), logit).rest;
        }
        return place_of(above, draw_.top_p, total_, total_);
    }

    // The whole row's nucleus holds that of the k likeliest. Its winner is usually in both, which
    // is quicker to show than to list many tokens.
    int32_t among_top_k(float floor) {
        const int32_t token = draw_.top_k > FEW_TOKENS ? among_all(floor) : UNDECIDED;
        return token != UNDECIDED && surely_survives(token) ? token : among_listed(floor);
    }

    bool surely_survives(int32_t token) {
        const Candidate winner{draw_.logits[token], token};
        const size_t k = draw_.top_k;
        listed_.clear();
        for (int block = 0; block < blocks_; block++) {
            each_at_least(block, winner.logit, [&](Candidate one) {
                if (one < winner) listed_.push_back(one);
            });
            if (listed_.size() >= k) return false;
        }
        if (draw_.top_p >= 1 || listed_.empty()) return true;
        const double before = listed_mass();
        // Any k tokens weigh at most what the k likeliest do, and each maximum is another token.
        listed_.push_back(winner);
        for (int block = 0; block < blocks_ && listed_.size() < k; block++)
            if (maxima_[block] < winner.logit) listed_.push_back({maxima_[block], UNDECIDED});
        return place_of(before, draw_.top_p, listed_mass(), INFINITY) == Nucleus::INSIDE;
    }

    // As `among_all`, but on a list, and a tie at the edge of the nucleus goes to the lower id.
    int32_t among_listed(float floor) {
        if (!list_top_k(likely_floor())) list_top_k(-FLT_MAX);
        const double total = draw_.top_p < 1 ? listed_mass() : 0;
        while (true) {
            Race race(draw_);
            for (const Candidate& candidate : listed_)
                if (candidate.logit >= floor) race.enter(candidate);
            const int32_t token = race.winner();
            if (token == UNDECIDED || draw_.top_p >= 1) return token;
            const Candidate winner{draw_.logits[token], token};
            const auto is_later = [&](Candidate other) { return !(other < winner); };
            listed_.erase(std::remove_if(listed_.begin(), listed_.end(), is_later), listed_.end());
            if (listed_.empty()) return token;
            const Nucleus place = place_of(listed_mass(), draw_.top_p, total, total);
            if (place != Nucleus::OUTSIDE) return place == Nucleus::INSIDE ? token : UNDECIDED;
        }
    }

    // One that few more than k tokens reach. Each block's maximum is another token, so the k-th of
    // them is safe. For a large k, this guesses how many blocks hold 1.5 k tokens at random.
    float likely_floor() {
        const int guess = std::ceil(-blocks_ * std::expm1(-1.5 * draw_.top_k / blocks_));
        const int place = std::min({draw_.top_k, guess, blocks_}) - 1;
        ranked_.assign(maxima_.begin(), maxima_.begin() + blocks_);
        std::nth_element(ranked_.begin(), ranked_.begin() + place, ranked_.end(), std::greater<>());
        return std::max(-FLT_MAX, ranked_[place]);
    }

    // Leaves the k likeliest in `listed_`, in no order. Returns false if the floor was too high.
    bool list_top_k(float floor) {
        const size_t k = draw_.top_k;
        const auto keep_k = [&] {
            std::nth_element(listed_.begin(), listed_.begin() + (k - 1), listed_.end());
            listed_.resize(k);
            floor = just_above(listed_.back().logit);  // a later token loses a tie
        };
        listed_.clear();
        for (int block = 0; block < blocks_; block++) {
            each_at_least(block, floor, [&](Candidate one) { listed_.push_back(one); });
            if (listed_.size() > 2 * k) keep_k();
        }
        if (listed_.size() > k) keep_k();
        return listed_.size() == k || floor == -FLT_MAX;
    }

    double listed_mass() const {
        double mass = 0;
        for (size_t start = 0; start < listed_.size(); start += BLOCK_TOKENS) {
            float block[BLOCK_TOKENS];
            for (size_t i = 0; i < BLOCK_TOKENS; i++)
                block[i] = start + i < listed_.size() ? listed_[start + i].logit : -INFINITY;
            mass += mass_of(block, top_).rest;
        }
        return mass;
    }

    const KernelSet& kernels_;
    Draw draw_;
    int blocks_, best_block_;
    float top_;
    double total_;  // of the row's weights, or zero until it is needed
    float last_[BLOCK_TOKENS];
    std::vector<float> maxima_, ranked_;
    std::vector<Candidate> listed_;
};

struct Batch {
    const KernelSet& kernels;
    const Draw* draws;
    int count;
    int32_t* tokens;
    std::atomic<int> taken{0};
};

void take_rows(void* data) {
    Batch& batch = *static_cast<Batch*>(data);
    RowSampler sampler(batch.kernels);
    for (int row; (row = batch.taken.fetch_add(1, std::memory_order_relaxed)) < batch.count;) {
        try {
            batch.tokens[row] = sampler.sample(batch.draws[row]);
        } catch (const std::bad_alloc&) {
            batch.tokens[row] = UNDECIDED;
        }
    }
}

}  // namespace

void sample(const KernelSet& kernels, const Draw* draws, int count, int32_t* tokens,
            RunOnTeam* run_on_team, int threads) {
    Batch batch{kernels, draws, count, tokens};
    int64_t logits = 0;
    for (int row = 0; row < count; row++) logits += draws[row].n_tokens;
    // All of the team or none: OpenMP ends the threads that a smaller team leaves out.
    if (run_on_team && threads > 1 && count > 1 && logits >= TEAM_LOGITS) {
        run_on_team(take_rows, &batch, threads, 0);
    } else {
        take_rows(&batch);
    }
}

}  // namespace caravan
